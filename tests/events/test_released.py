"""Today's engines and subscribers against the released ones, which run in another process."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import kvtier.events

# Both programs use only what the release has. The engine starts with events for a snapshot. After
# a line of input it sends more than a subscriber that is not reading can queue, to force a replay.
SHARED = """
import sys
import kvtier.events
from kvtier.events import *
assert kvtier.events.__file__.startswith(sys.argv[1])
GROUPS = [Group("full", 4), Group("window", 4, window=8), Group("chunked", 4, chunk=8)]
CREATED = Created("m", "f", {"gpu": 1, "disk": 2}, 4, 8, 1, GROUPS)
KEYS = [[("adapter", "a"), ("media", "m", -3)], []]
HELD = [
    Stored([2**64 - 1, 5], None, list(range(8)), 4, 0, ("gpu", "disk"), 80, [[4], [8]], KEYS),
    Stored(list(range(100)), 5, [2**32 - 1, *range(399)], 4, 1, ()),
]
CHANGES = [*HELD, Updated([5], 0, ("gpu",), ("cpu",), 35, 50), Removed([5], 0), Cleared(("gpu",))]
BATCHES = 2000
"""
ENGINE = """
import time
from kvtier.events._publisher import Publisher
class Source:
    queue = []
    def created(self): return CREATED
    def take(self): return self.queue.pop() if self.queue else None
    def snapshot(self): return self
    def piece(self, index): return HELD[index : index + 1] or None
    def close(self): pass
publisher = Publisher(sys.argv[2], Source(), engine_id="engine", dp_rank=3, heartbeat_s=0.1)
while not publisher.counts()["heartbeats"]:
    time.sleep(0.01)
print("bound", flush=True)
input()
Source.queue += [CHANGES] * BATCHES
while Source.queue:
    time.sleep(0.01)
print("sent", flush=True)
sys.stdin.read()
publisher.close()
assert publisher.counts()["replays"] and not publisher.counts()["refused_requests"]
"""
SUBSCRIBER = """
with Subscriber(sys.argv[2], silent_after_s=60) as subscriber:
    expected = [Recovering("join"), CREATED, *HELD, Synced()]
    assert [next(subscriber).event for _ in expected] == expected
    print("synced", flush=True)
    input()
    messages = (message for message in subscriber if message.id is not None)
    for id_, event in enumerate(CHANGES * BATCHES, 1):
        message = next(messages)
        assert (message.id, message.event, message.header.dp_rank) == (id_, event, 3)
    assert subscriber.counts()["gap"] and not subscriber.counts()["malformed"]
"""


@pytest.mark.timeout(60)
@pytest.mark.parametrize("old", ["engine", "subscriber"])
def test_the_stream_snapshots_and_replays_work_across_versions(released, folder, request, old):
    def start(name, code):
        env, root = os.environ, Path(kvtier.events.__file__).parents[1]
        if name == old:
            env, root = env | {"PYTHONPATH": str(released)}, released
        command = [sys.executable, "-c", SHARED + code, root, f"ipc://{folder}/kv"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        process = subprocess.Popen(command, env=env, text=True, bufsize=1, **pipes)
        request.addfinalizer(process.kill)
        return process

    engine = start("engine", ENGINE)
    assert engine.stdout.readline() == "bound\n"
    subscriber = start("subscriber", SUBSCRIBER)
    assert subscriber.stdout.readline() == "synced\n"
    engine.stdin.write("\n")
    assert engine.stdout.readline() == "sent\n"
    for process in subscriber, engine:
        process.communicate("\n")
        assert process.returncode == 0


def test_a_released_subscriber_recovers_from_an_engine_on_every_interface(released, publish, cache):
    cache.put(1)
    port = publish(cache, "tcp://*:0").address.rpartition(":")[2]
    code = """
with Subscriber(sys.argv[2], silent_after_s=60) as subscriber:
    assert [type(next(subscriber).event) for _ in range(4)] == [Recovering, Created, Stored, Synced]
"""
    command = [sys.executable, "-c", SHARED + code, released, f"tcp://127.0.0.1:{port}"]
    subprocess.run(command, env=os.environ | {"PYTHONPATH": str(released)}, check=True, timeout=60)
