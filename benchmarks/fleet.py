"""The remote tier at a fleet's size, against a stand-in S3 with a cloud's latency.

python -m benchmarks.fleet writers OBJECTS    # A first upload, a collection, twelve writers.
python -m benchmarks.fleet commands OBJECTS   # The memory of `kvtier store`.
python -m benchmarks.fleet burst TOKENS       # 200 arrivals at once, on simulated time.
python -m benchmarks.fleet slow-puts TOKENS   # Uploads that lag, on simulated time.
"""

import contextlib
import http.client
import itertools
import json
import multiprocessing
import os
import re
import struct
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from xxhash import xxh3_64_digest

from kvtier.tiering import TieredStore
from kvtier.tiering._remote.bucket import Bucket
from kvtier.tiering._remote.collection.changes import LINE, digests_of
from tests import s3

from .stand_in_s3 import OBJECT_BYTES, PAGE, PAGE_SECONDS, MadeUp

URL = "s3://bucket/kv"
SHAPE = {"layers": 1, "heads": 1, "head_size": 64, "dtype": "float16", "block_size": 16}
WRITERS = 12
WRITING_SECONDS = 40
FULLNESS = 0.95
PROMPT = 2048
KV = np.zeros((2, 1, PROMPT, 1, 64), "f2")
ARRIVALS = 200


class StandIn:
    """A bucket that release 0.1.0 has filled: it has a use record, and no catalog."""

    def __init__(self, objects, is_slow, running):
        with TieredStore("m", **SHAPE, host_size="1MiB") as store:
            fingerprint = store._session.manager.parts.engine.identity.fingerprint
        made_up = MadeUp(objects, fingerprint, int(time.time()) - 3600)
        command = [sys.executable, "-m", "benchmarks.stand_in_s3", json.dumps([*made_up, is_slow])]
        server = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.port = int(running.enter_context(server).stdout.readline())
        self.size = int(objects * OBJECT_BYTES / FULLNESS)
        os.environ.update(s3.environment(f"http://127.0.0.1:{self.port}"))
        lines = np.zeros(objects, LINE)
        lines["digest"] = digests_of(map(made_up.stem, range(objects)))
        lines["used"] = made_up.written + np.arange(objects) // 32 % 3000
        lines["written"] = lines["born"] = made_up.written
        record = struct.pack("<Q", self.size) + lines.tobytes()
        path = f"notes/{made_up.written}-{'0' * 8}-{'0' * 8}"
        Bucket(URL, 60).write(path, xxh3_64_digest(record) + record)

    def figures(self):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port)) as connection:
            connection.request("GET", "/figures")
            return json.load(connection.getresponse())


def open_writer(size):
    settings = {"remote_url": URL, "remote_size": size, "allow_unencrypted": ["remote"]}
    return TieredStore("m", **SHAPE, host_size="16MiB", max_age_s=86_400, **settings)


def manager_of(store):
    return store._session.manager


def resident(pid="self", field="VmRSS"):
    status = Path(f"/proc/{pid}/status").read_text()
    return int(re.search(rf"{field}:\s+(\d+)", status)[1]) / 1024


def longest_stall(is_over):
    """In milliseconds, of a thread that wants the interpreter every millisecond."""
    longest = 0.0
    while not is_over():
        began = time.perf_counter()
        time.sleep(0.001)
        longest = max(longest, time.perf_counter() - began - 0.001)
    return 1e3 * longest


def write_for_a_while(store, number):
    until = time.monotonic() + WRITING_SECONDS
    for prompt in itertools.takewhile(lambda _: time.monotonic() < until, itertools.count()):
        store.insert([number, prompt, *range(PROMPT - 2)], *KV)
    return manager_of(store).totals()["remote_pauses:"]


def other_writers(size, surveyed, results):
    """All but the first. They are idle until the survey has ended, and then wake together."""
    stores = [open_writer(size) for _ in range(WRITERS - 1)]
    surveyed.wait()
    with ThreadPoolExecutor(len(stores)) as threads:
        results.put(sum(threads.map(write_for_a_while, stores, itertools.count(1))))
    for store in stores:
        store.close()


def idle_stall(is_over, results):
    results.put(longest_stall(is_over.is_set))


def writers(objects, running):
    bucket = StandIn(objects, True, running)
    began = time.monotonic()
    store = running.enter_context(open_writer(bucket.size))
    opened = time.monotonic()
    store.insert([0, 1 << 30, *range(254)], *KV[:, :, :256])
    while not bucket.figures()["uploaded"]:
        time.sleep(0.01)
    print(f"start-up {opened - began:.2f} s, first upload {time.monotonic() - opened:.2f} s later")

    remote = manager_of(store).tiers[-1]
    while not remote._writing.collector._process:
        time.sleep(0.1)
    context = multiprocessing.get_context("spawn")
    surveyed, pauses, stalls = context.Event(), context.Queue(), context.Queue()
    helpers = [
        context.Process(target=other_writers, args=(bucket.size, surveyed, pauses), daemon=True),
        context.Process(target=idle_stall, args=(surveyed, stalls), daemon=True),
    ]
    for helper in helpers:
        helper.start()
    before = resident()
    peak = before
    is_over = threading.Event()
    with ThreadPoolExecutor(1) as probe:
        stall = probe.submit(longest_stall, is_over.is_set)
        while not (remote._election.news.size and remote._election.news.swept):
            time.sleep(0.5)
            peak = max(peak, resident())
        is_over.set()
    at_rest = bucket.figures()
    surveyed.set()
    print(f"the first survey and sweep ended after {time.monotonic() - opened:.0f} s")
    print(f"the engine's process meanwhile: {peak - before:.1f} MiB more")
    print(
        f"its longest stall: {stall.result():.1f} ms, and an idle process's {stalls.get():.1f} ms"
    )
    print(f"listings by {WRITERS} writers for those two: {at_rest['listed'] / objects:.2f}")

    paused = write_for_a_while(store, 0) + pauses.get()
    after = bucket.figures()
    listing_seconds = objects / PAGE * PAGE_SECONDS
    share = (after["uploaded"] - at_rest["uploaded"]) / bucket.size / WRITING_SECONDS
    print(f"written in the time of one listing: {share * listing_seconds:.2f} of remote_size")
    print(f"  pauses for room: {paused}")
    print(f"  listings meanwhile: {(after['listed'] - at_rest['listed']) / objects:.2f}")
    print(f"peak size: {after['peak'] / bucket.size:.3f} of remote_size")
    for pid in Path("/proc/self/task").glob("*/children"):
        for child in pid.read_text().split():
            if b"collector" in Path(f"/proc/{child}/cmdline").read_bytes():
                print(f"the collector's process at its peak: {resident(child, 'VmHWM'):.0f} MiB")
    helpers[0].join()


_MEASURED = """
import atexit, pathlib, re, sys
from kvtier.cli._app import app
status = pathlib.Path("/proc/self/status")
peak = lambda: int(re.search(r"VmHWM:\\s+(\\d+)", status.read_text())[1]) >> 10
atexit.register(lambda: print("  at its peak:", peak(), "MiB"))
app()
"""


def commands(objects, running):
    """The server answers at once, since latency would not change the memory."""
    bucket = StandIn(objects, False, running)
    for command in (["list"], ["verify"], ["gc", "--size", f"{bucket.size // 2}B"]):
        print(f"kvtier store {command[0]}:", flush=True)
        subprocess.run([sys.executable, "-c", _MEASURED, "store", *command, URL], check=False)


def simulated(setup, running):
    from tests.rig import bursts
    from tests.rig.engine import Rig

    folder = running.enter_context(tempfile.TemporaryDirectory())
    return running.enter_context(Rig(setup, folder, blind=True, **bursts.QUICK))


def burst(tokens, running):
    from tests.rig import bursts

    setup = bursts.setup_for(tokens, 256, 8192, max(400_000 // tokens, 2), host_blocks=2048)
    rig = simulated(setup, running)
    share = bursts.share_loaded_in_a_burst(rig, ARRIVALS, tokens)
    print(f"{share:.1%} of the stored tokens were loaded")


def slow_puts(tokens, running):
    from tests.rig import bursts

    prompts = 1_000_000 // tokens
    changes = {"host_blocks": 128, "disk_blocks": 5000}
    rig = simulated(bursts.setup_for(tokens, 256, 8192, 400_000 // tokens, **changes), running)
    share = bursts.share_uploaded_by_slow_puts(rig, prompts, tokens, put_seconds=0.4)
    back = rig.totals["read_back_blocks:"] / rig.totals["stored_blocks:remote"]
    print(f"{share:.1%} of the blocks reached the bucket, and {back:.0%} of those from the disk")


PARTS = {"writers": writers, "commands": commands, "burst": burst, "slow-puts": slow_puts}

if __name__ == "__main__":
    if len(sys.argv) != 3 or sys.argv[1] not in PARTS or not sys.argv[2].isdecimal():
        sys.exit(__doc__)
    with contextlib.ExitStack() as stack:
        PARTS[sys.argv[1]](int(sys.argv[2]), stack)
