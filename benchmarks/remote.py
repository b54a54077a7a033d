"""The remote tier against MinIO on loopback, with encryption on.

    python -m benchmarks.remote rates    # Reads and writes, beside plain obstore.
    python -m benchmarks.remote engine   # A hit's first token, and what a miss adds.

`make test` installs MinIO.
"""

import itertools
import os
import statistics
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import obstore.store
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from kvtier.cli._bench.timing import race, seconds
from kvtier.tiering import TieredStore
from kvtier.tiering._ledger.table import HOST
from kvtier.tiering._remote.bucket import Bucket
from kvtier.tiering._remote.format import record_start
from kvtier.tiering._remote.worker import STAGING, WRITE_THREADS
from kvtier.tiering._runtime.messages import NOWHERE, Read
from tests import models, s3
from tests.inside import Inside

URL = "s3://bucket/kv"
SPAN = 256
TOTAL_BYTES = 256 << 20
ROUNDS = 15
SHAPES = {
    "SmolLM2-135M": {"layers": 30, "heads": 3, "head_size": 64},
    "Llama 3 8B": {"layers": 32, "heads": 8, "head_size": 128},
}


class Rates:
    def __init__(self, name, shape, settings):
        a_token = 4 * shape["layers"] * shape["heads"] * shape["head_size"]
        self.objects = TOTAL_BYTES // (SPAN * a_token)
        self.bytes = self.objects * SPAN * a_token
        self.length = self.objects * SPAN
        self.content = os.urandom(record_start(SPAN // 64, 64 * a_token))
        size = 2, shape["layers"], self.length, shape["heads"], shape["head_size"]
        self.kv = np.random.default_rng(0).integers(1 << 14, size=size, dtype="u2").view("f2")
        self.out = np.zeros_like(self.kv)
        self.store = TieredStore(name, **shape, dtype="float16", block_size=64, **settings)
        self.cache = Inside(self.store._session.manager)
        self._turns = itertools.count()
        options = {"unsigned_payload": True, "client_options": {"allow_http": True}}
        self.plain = obstore.store.from_url("s3://bucket/plain", **options)

    def plain_write(self):
        turn = next(self._turns)
        self.paths = [f"{turn}/{number}" for number in range(self.objects)]
        put = partial(self.plain.put, file=self.content, use_multipart=False)
        return self._rate(WRITE_THREADS, put)

    def plain_read(self):
        return self._rate(STAGING.lanes, lambda path: len(self.plain.get(path).bytes()))

    def plain_read_and_cipher(self):
        """The most that any client can reach which decrypts. Both ways cost the same."""
        cipher = AESGCM(bytes(32))
        size = len(self.content) + 16
        outs = dict(zip(self.paths, np.ones((self.objects, size), "u1"), strict=True))

        def request(path):
            content = memoryview(self.plain.get(path).bytes())
            cipher.encrypt_into(bytes(12), content, None, outs[path].data)

        return self._rate(STAGING.lanes, request)

    def requests(self, work):
        """For each million tokens."""
        with (
            mock.patch.object(Bucket, "read", autospec=True, side_effect=Bucket.read) as get,
            mock.patch.object(Bucket, "write", autospec=True, side_effect=Bucket.write) as put,
        ):
            work()
        counts = {"GET": get.call_count, "PUT": put.call_count}
        return {kind: round(count * 1e6 / self.length) for kind, count in counts.items()}

    def write(self, with_copy=False):
        """From host memory, or from the caller's arrays, until the bucket has it all."""
        self._empty_host()
        self.tokens = [next(self._turns), *range(1, self.length)]
        before = self.cache.stats.totals["remote_requests:write"]
        copy = seconds(lambda: self.store.insert(self.tokens, *self.kv))
        assert self.cache.stats.totals["remote_requests:write"] == before
        took = seconds(self.store.flush)
        assert self.cache.stats.totals["remote_requests:write"] == before + self.objects
        return self.bytes / (took + copy * with_copy) / 1e6

    def read(self, with_copy=False):
        """The lookup, and the read into staging, or on into the caller's arrays."""
        self._empty_host()
        session = self.store._session
        self.out[:] = 0

        def to_arrays(hit):
            with session.layout.to_fill(list(self.out)) as buffers:
                assert session.load(hit, buffers)

        def to_staging(hit):
            (part,) = hit.segments.values()
            nowhere = [NOWHERE] * len(part.keys)
            read = Read("remote", part.origin, part.blocks.groups, nowhere, part.keys, part.places)
            (result,) = session.manager.run(session.manager.parts.workers.read_ahead(read), 60)
            assert not result.failures and result.transfers

        def work():
            with self.store.hold(self.tokens) as held:
                assert held.tokens == self.length
                (to_arrays if with_copy else to_staging)(held._hit)

        took = seconds(work)
        assert not with_copy or np.array_equal(self.out.view("u2"), self.kv.view("u2"))
        return self.bytes / took / 1e6

    def _empty_host(self):
        self.cache.arrange(self.cache.ledger.clear, HOST)

    def _rate(self, threads, request):
        with ThreadPoolExecutor(threads) as pool:
            return self.bytes / seconds(lambda: list(pool.map(request, self.paths))) / 1e6


def rates(settings):
    for name, shape in SHAPES.items():
        each = Rates(name, shape, settings | {"host_size": "2GiB"})
        print(f"{name}: objects of {len(each.content) / 2**20:.1f} MiB")
        for work in ("write", "read"):
            ways = {"obstore": getattr(each, f"plain_{work}"), "kvtier": getattr(each, work)}
            ways["with the copy"] = partial(ways["kvtier"], with_copy=True)
            if work == "read":
                ways["obstore and the cipher"] = each.plain_read_and_cipher
            _show(race(work, "MB/s", ways, ROUNDS))
            print(f"  {work}, requests a million tokens: {each.requests(ways['kvtier'])}")
        each.store.close()


def engine(settings, gate):
    from benchmarks.first_token import CACHED, Bench

    bench = Bench(settings)
    cache = bench.cache
    seeds = itertools.count(1000)

    def remote():
        bench.ask(bench.other)
        bench.push_out(lambda on_device: not on_device)
        before = cache.stats.totals["hit_tokens:remote"]
        took = bench.timed(bench.prompt, {})
        assert cache.stats.totals["hit_tokens:remote"] - before == CACHED
        return took

    def miss(state):
        cache.tiers["remote"].health.reads.state = state
        took = seconds(lambda: bench.ask(models.prompt(300, next(seeds)), store=False))
        return took * 1e3 - bench.forward

    _show(race("first token", "ms", {"device": bench.device, "remote": remote}, 20))
    gate.latency = 0.02
    waits = {state: statistics.median(miss(state) for _ in range(20)) for state in ("ready", "off")}
    print(f"At 20 ms of latency, a miss adds {waits['ready'] - waits['off']:.1f} ms")


def _show(figures):
    for f in figures:
        spread = f"{f.median:.0f} {f.unit} ({f.least:.0f} to {f.most:.0f})"
        print(f"  {f.work}, {f.who}: {spread}, {f.ratio:.2f} times")


def main(folder, part):
    (key := folder / "key").write_text(os.urandom(32).hex())
    settings = {"remote_url": URL, "remote_size": "1TiB", "remote_key_file": str(key)}
    with s3.minio(folder) as node:
        if part == "rates":
            os.environ.update(s3.environment(node.endpoint))
            with node.inside():
                rates(settings)
        else:
            with s3.Gate(node) as gate:
                os.environ.update(gate.env)
                engine(settings, gate)


if __name__ == "__main__":
    if sys.argv[1:] not in (["rates"], ["engine"]) or s3.missing():
        sys.exit(s3.missing() or __doc__)
    with tempfile.TemporaryDirectory(dir=".") as temporary:
        main(Path(temporary).absolute(), sys.argv[1])
