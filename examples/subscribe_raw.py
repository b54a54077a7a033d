"""Count an engine's blocks in each tier, with only pyzmq and msgpack. See docs/protocol.md.

    python examples/subscribe_raw.py ipc:///run/kv/events
    python examples/subscribe_raw.py tcp://10.0.0.5:5557 --key-file events.key

It repairs every gap with a snapshot, which is simple and always right. It trusts the engine.
"""

import argparse
import hmac
import json
import sys
import time
from collections import Counter
from pathlib import Path

import msgpack
import zmq
from zmq.utils import z85

HANDSHAKE_FAILED = (
    zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
    | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
    | zmq.EVENT_HANDSHAKE_FAILED_AUTH
)


def read_key(path):
    content = Path(path).read_bytes()
    key = bytes.fromhex(content.decode(json.detect_encoding(content), "replace"))
    if len(key) != 32:
        sys.exit(f"{path} must hold 64 hex digits")
    return key


def open_socket(kind, key):
    sock = zmq.Context.instance().socket(kind)
    sock.linger = 0
    if key:
        server_secret = z85.encode(hmac.digest(key, b"kvtier events server", "sha256"))
        client_secret = z85.encode(hmac.digest(key, b"kvtier events client", "sha256"))
        sock.curve_serverkey = zmq.curve_public(server_secret)
        sock.curve_publickey = zmq.curve_public(client_secret)
        sock.curve_secretkey = client_secret
    return sock


def apply(blocks, batch):
    """`blocks` maps (group, hash) to a set of tiers."""
    for event in batch["events"]:
        if event["type"] == "created":
            blocks.clear()
        elif event["type"] == "cleared":
            for block, tiers in list(blocks.items()):
                place(blocks, block, tiers - set(event["tiers"]))
        elif event["type"] in ("stored", "updated", "removed"):
            for block_hash in event["block_hashes"]:
                place(blocks, (event["group"], block_hash), set(event.get("tiers", ())))


def place(blocks, block, tiers):
    if tiers:
        blocks[block] = tiers
    else:
        blocks.pop(block, None)


def load_snapshot(blocks, endpoint, key, batch):
    """Returns the number of the last batch that the snapshot includes, or None if it failed."""
    if endpoint.startswith("ipc://"):
        address = endpoint + ".recovery"
    else:  # The advertised host may be a wildcard, so take only the port.
        address = endpoint.rpartition(":")[0] + ":" + batch["recovery"].rpartition(":")[2]
    request = {"version": 1, "type": "snapshot", "epoch": batch["epoch"], "piece": 0}
    with open_socket(zmq.REQ, key) as sock:
        sock.connect(address)
        while True:
            sock.send(msgpack.packb(request))
            if not sock.poll(5000):
                return None
            reply, *pieces = map(msgpack.unpackb, sock.recv_multipart())
            if reply["status"] != "ok":
                return None
            if not pieces:
                return reply["seq"]
            for piece in pieces:
                apply(blocks, piece)
            request.update(piece=request["piece"] + 1, seq=reply["seq"])


def main(endpoint, key):
    stream = open_socket(zmq.SUB, key)
    refusals = stream.get_monitor_socket(HANDSHAKE_FAILED)
    stream.subscribe(b"")
    stream.connect(endpoint)
    blocks = {}
    epoch = None
    last = None
    shown = None
    while True:
        ready, _, _ = zmq.select([stream, refusals], [], [])
        if refusals in ready:
            advice = "is this its events_key_file?" if key else "does it need --key-file?"
            sys.exit(f"The engine broke off the handshake: {advice}")
        _topic, number, payload = stream.recv_multipart()
        seq = int.from_bytes(number, "big")
        batch = msgpack.unpackb(payload)
        if batch["epoch"] != epoch or last is None or seq > last + 1:
            epoch = batch["epoch"]
            last = load_snapshot(blocks, endpoint, key, batch)
            if last is None:
                time.sleep(0.2)
                continue
        if seq == last + 1:
            apply(blocks, batch)
            last = seq
        counts = Counter(tier for tiers in blocks.values() for tier in tiers)
        if counts != shown:
            print(*(f"{tier}={counts[tier]}" for tier in ("gpu", "cpu", "disk")), flush=True)
            shown = counts


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("endpoint", help="the engine's events_endpoint")
    parser.add_argument("--key-file", help="the engine's events_key_file")
    options = parser.parse_args()
    main(options.endpoint, None if options.key_file is None else read_key(options.key_file))
