"""What a pool gains and costs, on a Ray cluster of two nodes on this machine.

    python -m benchmarks.pool [hits] [transfer] [directory] [private]

With no part named, all of them run. `hits` needs SmolLM2-135M-Instruct in the hub's cache.
"""

import argparse
import contextlib
import os
import random
import tempfile
import time
from statistics import median

import numpy as np
import psutil

from kvtier.events import Group
from kvtier.tiering._ledger.shape import Shape
from kvtier.tiering._peer.directory import PARTITIONS, Directory, pack
from tests.cluster.nodes import Cluster, eventually
from tests.engines import Server
from tests.offline import connector

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS = 2048
BLOCK = 64
BLOCKS = 32
BLOCK_BYTES = BLOCK * 30 * 3 * 64 * 2 * 4  # Tokens, layers, heads, head size, K and V, float32.
ROUNDS = 9


def prompt(length):
    return [random.randrange(1000, 40_000) for _ in range(length)]


class Engine:
    def __init__(self, cluster, node):
        self.node = cluster.nodes[node]
        flag = connector(ray_address=cluster.address, pool="benchmark", host_size="1GiB")
        options = "--dtype=float32", "--max-model-len=4096", f"--block-size={BLOCK}"
        options += ("--num-gpu-blocks-override=128",)
        with self.node.inside():
            self.server = Server(MODEL, "--kv-transfer-config", flag, *options, env=cluster.env)
            self.server.start()

    def call(self, method, *args, **kwargs):
        with self.node.inside():
            return getattr(self.server, method)(*args, **kwargs)

    def first_token(self, tokens):
        started = time.perf_counter()
        answer = self.call("complete", tokens, max_tokens=1)
        return time.perf_counter() - started, answer

    def queued(self, length):
        """The seconds that a new prompt waits to be scheduled."""
        before = self.call("metric", "vllm:request_queue_time_seconds_sum")
        self.first_token(prompt(length))
        return self.call("metric", "vllm:request_queue_time_seconds_sum") - before


def hits(cluster):
    with contextlib.ExitStack() as stack:
        a, b = engines = [Engine(cluster, node) for node in range(2)]
        for engine in engines:
            stack.callback(engine.server.kill)
        for engine in engines:
            engine.call("wait")
            engine.first_token(prompt(20))
        eventually(lambda: b.call("metric", "vllm:kvtier_peers"), 300)
        tokens = prompt(TOKENS + 1)
        computed, _ = a.first_token(tokens)
        time.sleep(10)
        device = []
        peer = []
        for _ in range(ROUNDS):
            seconds, expected = a.first_token(tokens)
            device.append(seconds)
            b.call("post", "/reset_prefix_cache")
            seconds, answer = b.first_token(tokens)
            if answer.cached_tokens:
                assert answer == expected
                peer.append(seconds)
        served = b.call("metric", "vllm:prompt_tokens_cached_by_source", source="p2p")
        assert served == len(peer) * TOKENS
        print(f"First token after {TOKENS} tokens: computed {computed:.2f} s,", end=" ")
        print(f"device hit {median(device):.3f} s, peer hit {median(peer):.3f} s", end=" ")
        print(f"({median(peer) / median(device):.2f} times; {len(peer)} of {ROUNDS} hit)")
        print(f"The first peer hit, with a new connection and cold memory: {peer[0]:.3f} s")
        short, missed = zip(*((b.queued(64), b.queued(160)) for _ in range(ROUNDS)), strict=True)
        print(f"In the queue: {1e3 * median(short):.1f} ms with no lookup,", end=" ")
        print(f"{1e3 * median(missed):.1f} ms with a miss")


def transfer(cluster):
    from tests.cluster.toy import Text, Toy

    shape = Shape([Group("full", BLOCK)], BLOCK)
    with contextlib.ExitStack() as stack:
        ids = cluster.node_ids()
        toys = []
        for node, node_id in zip(cluster.nodes, ids, strict=True):
            options = {"size": (2 * BLOCKS, BLOCK_BYTES), "host_size": "1GiB", "pool": "transfer"}
            info = {} if cluster.isolated else {"ray_node": node_id}
            with node.inside():
                toy = Toy(shape, ray_address=cluster.address, info=info, **options)
            toys.append(stack.enter_context(toy))
        text = toys[0].compute(Text(TOKENS, shape=shape))
        ours = []
        for _ in range(2 * ROUNDS):
            eventually(lambda: (hit := toys[1].load(text)) and hit.end == TOKENS)
            ours.append(toys[1].load_seconds)
        plain = float(cluster.run("-m", __spec__.name, "--driver=plain_transfer"))
    # Both ways are slow until the object stores' pages have been touched.
    size = BLOCKS * BLOCK_BYTES / 1e9
    ours = median(ours[ROUNDS:])
    print(f"{size * 1e3:.0f} MB from a peer's host tier to the device: {size / ours:.2f} GB/s")
    print(f"As one Ray object: {size / plain:.2f} GB/s. Ratio: {plain / ours:.2f}")


def plain_transfer(ray):
    @ray.remote(num_cpus=1)  # Each node has one.
    class End:
        def __init__(self):
            self.data = np.ones(BLOCKS * BLOCK_BYTES, np.uint8)

        def give(self):
            return self.data

        def take(self, other):
            started = time.perf_counter()
            ray.get(other.give.remote())
            return time.perf_counter() - started

    giver = End.remote()
    taker = End.remote()
    print(median([ray.get(taker.take.remote(giver)) for _ in range(2 * ROUNDS)][ROUNDS:]))


def directory(cluster):
    print(cluster.run("-m", __spec__.name, "--driver=load_a_partition"), end="")


def load_a_partition(ray):
    """Rates are by the partition's own CPU time, as the callers share this machine with it."""
    partition = ray.remote(Directory).remote()
    random = np.random.default_rng(0)
    members = 1000
    blocks = 1000
    share = BLOCKS // PARTITIONS

    def measured(calls):
        def usage(_):
            return time.process_time(), psutil.Process().memory_full_info().uss

        before = ray.get(partition.__ray_call__.remote(usage))
        ray.get(list(calls))
        return np.subtract(ray.get(partition.__ray_call__.remote(usage)), before)

    held = random.integers(1, 1 << 62, (members, blocks))
    seconds, memory = measured(
        partition.tell.remote(m, ["a"], pack(d), b"") for m, d in enumerate(held)
    )
    print(
        f"One partition: {held.size / seconds:,.0f} blocks a second in batches of {blocks},",
        end=" ",
    )
    print(f"{memory / held.size:.0f} bytes a block")
    new = random.integers(1, 1 << 62, (members, share))
    seconds, _ = measured(
        partition.tell.remote(m, None, pack(new[m]), pack(held[m, :share])) for m in range(members)
    )
    print(f"{members / seconds:,.0f} updates a second, each adding and removing {share} blocks")
    seconds, _ = measured(partition.find.remote(0, pack(digests)) for digests in new)
    print(f"{members / seconds:,.0f} lookups a second, each of {share} blocks")


def private(cluster):
    from tests.cluster.toy import Toy

    with (
        tempfile.TemporaryDirectory() as folder,
        cluster.nodes[0].inside(),
        Toy(disk_path=folder, disk_size="1MiB") as toy,
    ):
        eventually(lambda: toy.level("flushers:ray"), 300)
        time.sleep(15)
        (driver,) = (p for p in psutil.Process().children() if "_ray.driver" in str(p.cmdline()))
        processes = [driver, *driver.children(recursive=True)]
        before = sum(sum(process.cpu_times()[:2]) for process in processes)
        time.sleep(30)
        used = sum(sum(process.cpu_times()[:2]) for process in processes) - before
        memory = sum(process.memory_full_info().pss for process in processes)
    print(f"A private Ray: {len(processes)} processes, {memory / 1e6:.0f} MB,", end=" ")
    print(f"{used / 30:.1%} of a core while idle")


PARTS = {part.__name__: part for part in (hits, transfer, directory, private)}
DRIVERS = {driver.__name__: driver for driver in (plain_transfer, load_a_partition)}


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="*")
    parser.add_argument("--driver", choices=DRIVERS, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"no such part: {', '.join(unknown)}")
    if options.driver:
        import ray

        ray.init(os.environ["RAY_ADDRESS"], log_to_driver=False)
        DRIVERS[options.driver](ray)
        return
    os.environ.pop("RAY_ADDRESS", None)
    with Cluster() as cluster:
        os.environ.update(cluster.env)
        for name in options.parts or PARTS:
            PARTS[name](cluster)
            print(f"({name}: load average {os.getloadavg()[0]:.1f})", flush=True)


if __name__ == "__main__":
    main()
