"""Count an engine's blocks in each tier, with only pyzmq and msgpack. See docs/protocol.md.

    python examples/subscribe_raw.py tcp://127.0.0.1:5557

It repairs every gap with a snapshot, which is simple and always right. It trusts the engine.
"""

import sys
import time
from collections import Counter

import msgpack
import zmq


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


def load_snapshot(blocks, endpoint, batch):
    """Returns the number of the last batch that the snapshot includes, or None if it failed."""
    if endpoint.startswith("ipc://"):
        address = endpoint + ".recovery"
    else:  # The advertised host may be a wildcard, so take only the port.
        address = endpoint.rpartition(":")[0] + ":" + batch["recovery"].rpartition(":")[2]
    request = {"version": 1, "type": "snapshot", "epoch": batch["epoch"], "piece": 0}
    with zmq.Context.instance().socket(zmq.REQ) as sock:
        sock.linger = 0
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


def main(endpoint):
    stream = zmq.Context.instance().socket(zmq.SUB)
    stream.subscribe(b"")
    stream.connect(endpoint)
    blocks, epoch, last, shown = {}, None, None, None
    while True:
        _topic, number, payload = stream.recv_multipart()
        seq, batch = int.from_bytes(number, "big"), msgpack.unpackb(payload)
        if batch["epoch"] != epoch or last is None or seq > last + 1:
            epoch, last = batch["epoch"], load_snapshot(blocks, endpoint, batch)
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
    main(sys.argv[1] if len(sys.argv) > 1 else "tcp://127.0.0.1:5557")
