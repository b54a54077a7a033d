"""Both sides of the recovery protocol, with no sockets and a clock that the test turns."""

import random
from collections import Counter

import msgpack
import pytest

from kvtier.events import (
    Fault,
    PrefixIndex,
    Recovering,
    Silent,
    Synced,
    _position,
    _recovery,
    _wire,
)
from kvtier.events._follower import Follower
from kvtier.events._history import History
from kvtier.events._recovery import SNAPSHOT_IDLE_S, SNAPSHOT_MAX_S, Recovery

from .support import CREATED, HEADER, ToyCache, batch, events_of, pack


class Engine:
    def __init__(self, epoch="epoch", replay_bytes=1 << 20, prompts=0):
        self.cache, self.history = ToyCache(), History(replay_bytes)
        self.header = HEADER._replace(epoch=epoch)
        self.recovery = Recovery(self.cache, self.history, lambda: self.header, Counter())
        self.send([CREATED])
        for seed in range(prompts):
            self.change(seed)

    def send(self, events=()):
        frames = batch(self.history.next_seq, events, self.header)
        self.history.append(frames[2])
        return frames

    def change(self, seed, tiers=("gpu",)):
        self.cache.put(seed, tiers)
        return self.send(self.cache.take() or ())

    def ask(self, now=0, **request):
        reply, *batches = self.recovery.answer(pack({"epoch": self.header.epoch, **request}), now)
        return msgpack.unpackb(reply), batches


class Reader:
    def __init__(self):
        self.index, self.notices = PrefixIndex(), []
        self.follower = Follower("a", 0, None)

    def hear(self, frames, now=0):
        self.follower.on_batch(frames, now)
        self.drain()

    def ask(self, engine, now=0):
        if request := self.follower.request():
            self.follower.on_reply(engine.recovery.answer(_wire.pack(request), now))
            self.drain()
        return request

    def catch_up(self, engine):
        return [request.__struct_config__.tag for request in iter(lambda: self.ask(engine), None)]

    def drain(self):
        while self.follower.deliver_queued():
            pass
        for message in self.follower.messages:
            self.index.apply(message)
            if message.id is None:
                self.notices.append(message.event)
        self.follower.messages.clear()


@pytest.mark.parametrize("seed", range(30))
def test_readers_converge_through_loss_restarts_and_expiry(seed, monkeypatch):
    rng = random.Random(seed)
    monkeypatch.setattr(_position, "_EARLY_BYTES", rng.choice([0, 2000, 1 << 20]))
    monkeypatch.setattr(_recovery, "_PIECE_CACHE_BYTES", rng.choice([0, 1 << 20]))
    replay_bytes, loss = rng.choice([0, 3000, 1 << 20]), rng.choice([0.05, 0.5])
    engine, readers, now = Engine("0", replay_bytes), [Reader(), Reader()], 0
    for step in range(1, 200):
        now += rng.choice([0.01] * 30 + [6])
        engine.recovery.expire(now)
        if rng.random() < 0.01:
            engine = Engine(str(step), replay_bytes, prompts=3)
        frames = engine.change(rng.randrange(12), rng.choice([(), ("gpu",), ("cpu", "disk")]))
        for reader in readers:
            heard = rng.random() > loss
            if heard:
                reader.hear(frames, now)
            for _ in range(rng.randrange(4)):
                reader.ask(engine, now)
            if heard and reader.notices[-1] == Synced():
                assert engine.cache.mirrored_by(reader.index, "a")
    heartbeat = engine.send()
    for reader in readers:
        reader.hear(heartbeat, now)
        for _ in range(100):
            reader.ask(engine, now := now + 0.3)
        assert reader.notices[-1] == Synced()
        assert engine.cache.mirrored_by(reader.index, "a")
        assert not any(isinstance(notice, Fault) for notice in reader.notices)


@pytest.mark.parametrize(("replay_bytes", "last"), [(1 << 20, "replay"), (0, "snapshot")])
def test_a_gap_is_replayed_if_it_can_be(replay_bytes, last):
    engine, reader = Engine(replay_bytes=replay_bytes), Reader()
    reader.hear(batch(0, [CREATED]))
    engine.change(1)
    reader.hear(engine.send())
    assert reader.catch_up(engine)[-1] == last
    assert reader.notices == [Recovering("join"), Synced(), Recovering("gap"), Synced()]
    assert engine.cache.mirrored_by(reader.index, "a")


def test_a_wild_sequence_number_is_forgotten():
    engine, reader = Engine(), Reader()
    reader.hear(batch(0, [CREATED]))
    reader.hear(batch(2**63))
    reader.hear(engine.change(1))
    assert reader.notices[-1] == Synced()
    assert engine.cache.mirrored_by(reader.index, "a")


@pytest.mark.parametrize(
    "reply",
    [
        [b"junk"],
        [pack({"status": "invalid"})],
        [pack({"status": "ok", "seq": 1})],
        [pack({"status": "ok", "seq": 9}), batch(9)[2]],
        [pack({"status": "ok", "seq": 1}), b"junk"],
    ],
)
def test_a_bad_reply_leads_to_a_snapshot(reply):
    engine, reader = Engine(prompts=1), Reader()
    reader.hear(batch(0, [CREATED]))
    reader.hear(engine.send())
    reader.follower.on_reply(reply)
    reader.drain()
    assert reader.notices[-1].reason == "malformed"
    assert set(reader.catch_up(engine)) == {"snapshot"}
    assert engine.cache.mirrored_by(reader.index, "a")


def test_silence_is_reported_once_and_ends():
    engine, reader = Engine(), Reader()
    reader.hear(batch(0, [CREATED]))
    for now in 0.5, 2, 3:
        reader.follower.check_silence(now)
    reader.hear(engine.send(), 4)
    assert reader.notices[1:] == [Synced(), Silent(), Synced()]


def test_readers_share_a_snapshot_and_its_ids_rise():
    engine = Engine(prompts=5)
    seq = engine.ask(type="snapshot", piece=0)[0]["seq"]
    engine.change(9)
    pieces = [engine.ask(type="snapshot", piece=i, seq=seq)[1] for i in range(5)]
    assert [id_ for piece in pieces for p in piece for id_, _ in events_of(p)] == [*range(6)]
    assert pieces[-1] == []
    assert engine.cache.snapshots_opened == 1


def test_a_reader_is_not_robbed_of_a_snapshot_that_newcomers_cannot_use():
    engine = Engine(replay_bytes=0, prompts=3)
    seq = engine.ask(type="snapshot", piece=0)[0]["seq"]
    engine.change(9)
    assert engine.ask(type="snapshot", piece=0)[0]["status"] == "busy"
    assert engine.ask(now=2, type="snapshot", piece=0)[0]["seq"] == seq + 1
    assert engine.ask(now=2, type="snapshot", piece=1, seq=seq)[0]["status"] == "gone"


def test_snapshots_close_when_unused_and_when_old():
    engine = Engine(prompts=3)
    seq = engine.ask(type="snapshot", piece=0)[0]["seq"]
    engine.recovery.expire(SNAPSHOT_IDLE_S + 1)
    assert engine.cache.open_snapshots == 0
    engine.ask(type="snapshot", piece=0)
    engine.ask(now=SNAPSHOT_MAX_S, type="snapshot", piece=1, seq=seq)
    engine.recovery.expire(SNAPSHOT_MAX_S + 1)
    assert engine.cache.open_snapshots == 0


@pytest.mark.parametrize(
    ("fields", "status"),
    [
        ({"type": []}, "invalid"),
        ({"type": "replay", "seq": -1}, "invalid"),
        ({"type": "replay", "seq": 0, "version": 2}, "invalid"),
        ({"type": "snapshot", "piece": 7, "seq": 0}, "invalid"),
        ({"type": "snapshot", "piece": 1}, "invalid"),
        ({"type": "replay", "seq": 99}, "gone"),
        ({"type": "replay", "seq": 0, "epoch": "old"}, "gone"),
    ],
)
def test_bad_requests_are_refused(fields, status):
    engine = Engine()
    engine.ask(type="snapshot", piece=0)
    reply, batches = engine.ask(**fields)
    assert (reply["status"], batches) == (status, [])


def test_history_is_bounded_in_bytes():
    history = History(10_000)
    for _ in range(100):
        history.append(bytes(1000))
    assert history.since(0) == []
    assert 5000 < sum(map(len, history.since(history.first_seq))) <= 10_000
