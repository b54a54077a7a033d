"""Count an engine's blocks in each tier, with only pyzmq and msgpack. See docs/protocol.md.

    python examples/subscribe_raw.py ipc:///run/kv/events
    python examples/subscribe_raw.py tcp://10.0.0.5:5557 --key-file events.key

This client repairs every gap with a snapshot, which is simpler than a replay and always right.
It does not validate what the engine sends.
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

KEY_BYTES = 32
REPLY_TIMEOUT_MS = 5000
RETRY_S = 0.2
HANDSHAKE_FAILED = (
    zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
    | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
    | zmq.EVENT_HANDSHAKE_FAILED_AUTH
)


def read_key(path):
    content = Path(path).read_bytes()
    # The file may be UTF-16, or start with a byte order mark.
    text = content.decode(json.detect_encoding(content), "replace")
    key = bytes.fromhex(text)
    if len(key) != KEY_BYTES:
        sys.exit(f"{path} must hold 64 hex digits")
    return key


def open_socket(kind, key):
    """A ZeroMQ socket, which is encrypted if there is a key."""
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
    """Apply a batch's events to `blocks`, which maps (group, hash) to a set of tiers."""
    for event in batch["events"]:
        if event["type"] == "created":
            blocks.clear()
        elif event["type"] == "cleared":
            for block, tiers in list(blocks.items()):
                place(blocks, block, tiers - set(event["tiers"]))
        elif event["type"] in ("stored", "updated", "removed"):
            tiers = set(event.get("tiers", ()))  # A `removed` event has no tiers.
            for block_hash in event["block_hashes"]:
                place(blocks, (event["group"], block_hash), tiers)


def place(blocks, block, tiers):
    """Record a block's tiers, or forget the block if it is in none."""
    if tiers:
        blocks[block] = tiers
    else:
        blocks.pop(block, None)


def recovery_address(endpoint, batch):
    if endpoint.startswith("ipc://"):
        return endpoint + ".recovery"
    # The advertised host may be a wildcard, so only the advertised port is used.
    scheme_and_host = endpoint.rpartition(":")[0]
    port = batch["recovery"].rpartition(":")[2]
    return f"{scheme_and_host}:{port}"


def load_snapshot(blocks, endpoint, key, batch):
    """Fill `blocks` from a snapshot. Returns the number of its last batch, or None on failure."""
    request = {"version": 1, "type": "snapshot", "epoch": batch["epoch"], "piece": 0}
    with open_socket(zmq.REQ, key) as sock:
        sock.connect(recovery_address(endpoint, batch))
        while True:
            sock.send(msgpack.packb(request))
            if not sock.poll(REPLY_TIMEOUT_MS):
                return None
            reply, *batches = map(msgpack.unpackb, sock.recv_multipart())
            if reply["status"] != "ok":
                return None
            if not batches:
                return reply["seq"]
            for each in batches:
                apply(blocks, each)
            request.update(piece=request["piece"] + 1, seq=reply["seq"])


def main(endpoint, key):
    stream = open_socket(zmq.SUB, key)
    refusals = stream.get_monitor_socket(HANDSHAKE_FAILED)
    stream.subscribe(b"")
    stream.connect(endpoint)
    blocks = {}
    epoch = None
    last_seq = None
    shown = None
    while True:
        ready, _, _ = zmq.select([stream, refusals], [], [])
        if refusals in ready:
            advice = "is this its events_key_file?" if key else "does it need --key-file?"
            sys.exit(f"The engine broke off the handshake: {advice}")
        _topic, number, payload = stream.recv_multipart()
        seq = int.from_bytes(number, "big")
        batch = msgpack.unpackb(payload)
        if batch["epoch"] != epoch or last_seq is None or seq > last_seq + 1:
            epoch = batch["epoch"]
            last_seq = load_snapshot(blocks, endpoint, key, batch)
            if last_seq is None:
                time.sleep(RETRY_S)
                continue
        if seq == last_seq + 1:
            apply(blocks, batch)
            last_seq = seq
        counts = Counter(tier for tiers in blocks.values() for tier in tiers)
        if counts != shown:
            print(*(f"{tier}={counts[tier]}" for tier in ("gpu", "cpu", "disk")), flush=True)
            shown = counts


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("endpoint", help="the engine's events_endpoint")
    parser.add_argument("--key-file", help="the engine's events_key_file")
    options = parser.parse_args()
    key = None if options.key_file is None else read_key(options.key_file)
    main(options.endpoint, key)
