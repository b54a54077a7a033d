import threading
import time
from collections import deque

import msgpack
import pytest
import zmq

from kvtier.events import PrefixIndex, Removed, Subscriber, _pacing, _publisher
from kvtier.events._decode import decode

from .support import ToyCache, events_of, mirror, pack, read_until, wait_for


def listen(open_socket, publisher, **options):
    sock = open_socket(zmq.SUB)
    for name, value in options.items():
        setattr(sock, name, value)
    sock.subscribe(b"")
    sock.connect(publisher.address)
    return sock, decode(sock.recv_multipart()[2]).header


def test_joining_and_waking_do_not_wait_for_a_heartbeat(publish, cache, open_socket):
    publisher = publish(cache, heartbeat_s=1000, dp_rank=2)
    sock, header = listen(open_socket, publisher)
    assert (header.engine_id, header.dp_rank, header.heartbeat_s) == ("engine", 2, 1000)
    for tiers in ("gpu",), ("cpu",), ():
        cache.put(1, tiers)
    publisher.wake()
    frames = [sock.recv_multipart() for _ in range(3)]
    first = int.from_bytes(frames[0][1])
    assert [int.from_bytes(frame[1]) - first for frame in frames] == [0, 1, 2]
    events = [msgpack.unpackb(frame[2])["events"][0] for frame in frames]
    assert [(e["id"], e["type"]) for e in events] == [(1, "stored"), (2, "updated"), (3, "removed")]
    assert {"old_tiers", "tiers", "old_priority", "priority"} < events[1].keys()


def test_the_source_is_read_without_being_woken(publish, cache):
    publisher = publish(cache, heartbeat_s=0.02)
    cache.put(1)
    wait_for(lambda: publisher.counts()["heartbeats"] > 2 and not cache.queue)
    assert publisher.counts()["events"] == 2


def test_an_idle_publisher_sleeps(publish):
    class Counting(ToyCache):
        takes = 0

        def take(self):
            self.takes += 1

    source = Counting()
    publish(source, heartbeat_s=1000).wake()
    time.sleep(0.2)
    assert source.takes <= 3


def test_closing_sends_what_is_left_and_can_be_repeated(publish, cache, open_socket):
    publisher = publish(cache, heartbeat_s=1000)
    sock, _ = listen(open_socket, publisher)
    cache.put(1)
    publisher.close()
    publisher.wake()
    publisher.close()
    assert events_of(sock.recv_multipart()[2]) == [(1, cache.held[1])]
    assert "kvtier-events" not in [thread.name for thread in threading.enumerate()]


def test_events_lost_to_an_exception_are_repaired(publish, caplog):
    class Faulty(ToyCache):
        fail = False

        def take(self):
            events = super().take()
            if events and self.fail:
                self.fail = False
                raise RuntimeError("lost it")
            return events

    cache, index = Faulty(), PrefixIndex()
    publisher = publish(cache)
    with Subscriber({"a": publisher.address}) as subscriber:
        read_until(subscriber)
        cache.fail = True
        cache.put(1)
        publisher.wake()
        mirror(subscriber, index, cache, "a")
    assert publisher.counts()["errors"] == 1
    assert "lost it" in caplog.text


def test_an_endless_source_does_not_starve_recovery(publish):
    class Endless(ToyCache):
        def take(self):
            time.sleep(0.001)
            return [] if self.queue is None else super().take()

    cache = Endless()
    publisher = publish(cache, heartbeat_s=0.05)
    cache.queue = None
    with Subscriber(publisher.address) as subscriber:
        read_until(subscriber)
    assert publisher.counts()["snapshots"] == 1


def test_a_stalled_subscriber_holds_nothing_up(publish, cache, open_socket):
    publisher = publish(cache)
    stalled, _ = listen(open_socket, publisher, rcvhwm=1, rcvbuf=1024)
    cache.put(1, blocks=200)
    cache.queue *= 3000
    publisher.wake()
    wait_for(lambda: publisher.counts()["batches"] == 3001)
    received = 0
    while stalled.poll(100):
        received += bool(stalled.recv_multipart())
    assert received < 3000


def test_a_flood_of_requests_gets_a_bounded_share(publish, cache, open_socket):
    for seed in range(10):
        cache.put(seed)
    publisher = publish(cache)
    _, header = listen(open_socket, publisher)
    clock = time.pthread_getcpuclockid(publisher._thread.ident)
    flooder = open_socket(zmq.DEALER)
    flooder.sndhwm = 0
    flooder.connect(header.recovery)
    started, cpu = time.monotonic(), time.clock_gettime(clock)
    for _ in range(15_000):
        flooder.send(pack({"type": "snapshot", "epoch": header.epoch, "piece": 0}))
        flooder.send(b"junk")
    with Subscriber({"a": publisher.address}) as subscriber:
        mirror(subscriber, PrefixIndex(), cache, "a")
    time.sleep(0.5)
    # A bound on the share, which a slow or busy machine cannot break.
    allowed = 2 * (_pacing._CLIENT_SHARE * (time.monotonic() - started) + _pacing._CLIENT_BURST_S)
    assert time.clock_gettime(clock) - cpu < allowed
    assert publisher.counts()["refused_requests"] > 0
    assert publisher.counts()["errors"] == 0


@pytest.fixture
def waits(monkeypatch):
    """For each wait of a publisher's thread, whether `wake` would end it."""
    recorded = []
    poll = zmq.zmq_poll

    def recording_poll(polled, timeout):
        if timeout and threading.current_thread().name == "kvtier-events":
            recorded.append(any(isinstance(each, int) for each, _ in polled))
        return poll(polled, timeout)

    monkeypatch.setattr(zmq, "zmq_poll", recording_poll)
    return recorded


class Bursts(ToyCache):
    """Has `size` batches for each turn of the publisher, like a sender that waits for its own."""

    def __init__(self, size, turns):
        super().__init__()
        self.script = deque(([[Removed([1], 0)]] * size + [None]) * turns)

    def take(self):
        return self.script.popleft() if self.script else None


@pytest.mark.parametrize(("size", "is_woken"), [(1, False), (48, True)])
def test_only_a_source_that_fills_no_more_than_a_batch_is_made_to_wait(
    publish, waits, monkeypatch, size, is_woken
):
    monkeypatch.setattr(_publisher, "_TURN_S", 1000)
    source = Bursts(size, turns=5)
    publisher = publish(source, heartbeat_s=1000)
    wait_for(lambda: publisher.wake() or len(waits) >= 5)
    assert waits[:5] == [is_woken] * 5


def test_the_pause_for_gathering_shrinks_under_load_and_comes_back():
    gathering = _pacing.Gathering()
    batches = [1, 0, 2, 2, 48, 1, 48, 1, 1, 1, 1, 1, 1, 1, 1, 1]
    pauses_ms = [round(1000 * gathering.pause_after(count)) for count in batches]
    assert pauses_ms == [20, 0, 10, 5, 0, 0, 0, 0, 0, 1, 2, 4, 8, 16, 20, 20]
