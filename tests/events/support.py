"""A cache small enough to read, behind the `EventSource` interface, and helpers for waiting."""

import hashlib
import threading
import time
from collections import deque

import msgpack

from kvtier.events import Created, Group, Message, PrefixIndex, Removed, Stored, Synced, Updated
from kvtier.events._curve import Curve
from kvtier.events._decode import decode
from kvtier.events._encode import encode
from kvtier.events._types import Header

BLOCK = 4
CREATED = Created("model", "print", {"gpu": 8, "cpu": 16}, BLOCK, BLOCK, 0, [Group("full", BLOCK)])
HEADER = Header("engine", "epoch", 0, 1.5, 0.05, "tcp://127.0.0.1:1")


def block_hash(*identity):
    return int.from_bytes(hashlib.sha256(repr(identity).encode()).digest()[:8])


def chain(tokens, tiers=("gpu",), start=0, *, size=BLOCK, group=0, tag=None, **fields):
    """The stored event for a prompt's blocks from index `start` on."""
    hashes = [block_hash(tag, tokens[:end]) for end in range(size, len(tokens) + 1, size)]
    parent = hashes[start - 1] if start else None
    own = tokens[start * size : len(hashes) * size]
    return Stored(hashes[start:], parent, own, size, group, tiers, **fields)


def prompt(seed, blocks=3):
    """Whole blocks and one more token, so that all of the blocks can hit."""
    return [seed * 1000 + i for i in range(blocks * BLOCK + 1)]


def pack(fields):
    """A recovery message as another client would write it."""
    return msgpack.packb({"version": 1, **fields})


def curve(key_file):
    return Curve.read(key_file, "events_key_file")


def events_of(payload):
    decoded = decode(payload)
    return list(zip(decoded.ids, decoded.events, strict=True))


def batch(seq, events=(), header=HEADER, **overrides):
    (payload,), _ = encode(header, list(events), 0)
    if overrides:
        payload = msgpack.packb(msgpack.unpackb(payload) | overrides)
    return [b"kvtier", seq.to_bytes(8, "big"), payload]


class ToyCache:
    """Holds unrelated prompts, each whole and in one set of tiers."""

    def __init__(self):
        self.held = {}
        self.queue = deque()
        self.open_snapshots = 0
        self.snapshots_opened = 0
        self._taken = {}

    def put(self, seed, tiers=("gpu",), blocks=3):
        stored = chain(prompt(seed, blocks), tiers)
        old = self.held.pop(seed, None)
        if tiers:
            self.held[seed] = stored
        if old is None:
            event = stored if tiers else None
        elif tiers:
            event = Updated(old.block_hashes, 0, old.tiers, tiers)
        else:
            event = Removed(old.block_hashes, 0)
        if event:
            self.queue.append((seed, self.held.get(seed), event))

    def created(self):
        return CREATED

    def take(self):
        if not self.queue:
            return None
        seed, state, event = self.queue.popleft()
        self._taken[seed] = state
        return [event]

    def snapshot(self):
        assert self.open_snapshots == 0
        self.open_snapshots += 1
        self.snapshots_opened += 1
        return _ToySnapshot(self, [state for state in self._taken.values() if state])

    def mirrored_by(self, index, engine):
        """Whether the index holds exactly this cache's blocks, in the same tiers."""
        counts = dict.fromkeys(("gpu", "cpu", "disk"), 0)
        for stored in self.held.values():
            match = index.match([*stored.token_ids, 0]).get(engine)
            if match is None or getattr(match, stored.tiers[0]) != len(stored.token_ids):
                return False
            for tier in stored.tiers:
                counts[tier] += len(stored.block_hashes)
        return index.blocks(engine) == counts and index.skipped == 0


class _ToySnapshot:
    def __init__(self, cache, events):
        self._cache, self._events = cache, events

    def piece(self, index):
        return self._events[2 * index : 2 * index + 2] or None

    def close(self):
        self._cache.open_snapshots -= 1


def fold(*events, created=CREATED, engine="a"):
    index = PrefixIndex()
    for event in (created, *events):
        index.apply(Message(engine, event))
    return index


def wait_for(condition, timeout=20):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.005)


def read_until(subscriber, kind=Synced, timeout=20):
    """Messages up to and including the first event of this type."""
    messages = []
    watchdog = threading.Timer(timeout, subscriber.close)
    watchdog.start()
    try:
        for message in subscriber:
            messages.append(message)
            if isinstance(message.event, kind):
                return messages
    finally:
        watchdog.cancel()
    raise AssertionError(f"no {kind} in {timeout} s; the last messages: {messages[-5:]}")


def mirror(subscriber, index, cache, engine, timeout=20):
    """Feed the index until it equals the cache."""
    deadline = time.monotonic() + timeout
    while True:
        messages = subscriber.get_events(0.05)
        for message in messages:
            index.apply(message)
        if not messages and cache.mirrored_by(index, engine):
            return
        assert time.monotonic() < deadline, f"never caught up: {subscriber.counts()}"
