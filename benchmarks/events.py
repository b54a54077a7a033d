"""The event stream against vLLM's, and the prefix index as it grows.

    python benchmarks/events.py [--only stream|index] [--merge] [--json]

Stream: a publisher here and a subscriber in another process, over loopback TCP. Each side gets
its events ready-made and decodes all of them to typed objects. The sender stays a fixed number of
batches ahead, so nothing is dropped. Rounds alternate, and the best of each side counts.

The two sides do not do the same work. vLLM's decoder makes a Python integer of every token, while
kvtier's keeps long lists packed until they are read, and no token is read here. kvtier's side is a
whole `Subscriber`, which checks each event and looks for gaps, while vLLM's is a bare decoder. And
both sides send each batch as it was queued, while an engine's ledger merges a backlog into full
batches. With --merge, kvtier's source does that too, so the two sides' batches differ in size.
"""

import argparse
import json
import multiprocessing
import os
import random
import time
import tracemalloc
from collections import deque
from functools import partial

import msgspec
import zmq

from kvtier.events import Created, Group, Message, PrefixIndex, Stored, Subscriber
from kvtier.events._publisher import Publisher

BLOCK = 16
VOCABULARY = 128_000
CREATED = Created("model", "", {"gpu": 1 << 20}, BLOCK, BLOCK, 0, [Group("full", BLOCK)])
# Each shape gives the events in a batch, and the blocks in an event.
SHAPES = {
    "prefill": (4, 128),
    "short prompts": (16, 16),
    "decode": (16, 1),
}
BATCHES_AHEAD = 48
SENDER_PAUSE_S = 0.0003
FULL_BATCH_BLOCKS = 256  # The ledger's limit.
LOOKUPS = 1000


def random_chain(rng, blocks):
    hashes = [rng.getrandbits(64) for _ in range(blocks)]
    tokens = rng.choices(range(VOCABULARY), k=blocks * BLOCK)
    return Stored(hashes, None, tokens, BLOCK, 0, ("gpu",))


class QueueSource:
    """An event source of ready-made batches. It is also its own snapshot, which is empty."""

    def __init__(self):
        self.batches = deque()

    def created(self):
        return CREATED

    def take(self):
        return self.batches.popleft() if self.batches else None

    def snapshot(self):
        return self

    def piece(self, index):
        return None

    def close(self):
        pass


class MergingSource(QueueSource):
    """A `QueueSource` that joins waiting batches until they make a full one."""

    def take(self):
        events = []
        blocks = 0
        while self.batches and blocks < FULL_BATCH_BLOCKS:
            batch = self.batches.popleft()
            events += batch
            blocks += len(batch) * len(batch[0].block_hashes)  # A batch's events are of one size.
        return events or None


def read_kvtier(address):
    """Yield the number of blocks in each read of kvtier's stream."""
    with Subscriber(address) as subscriber:
        while True:
            events = [message.event for message in subscriber.get_events()]
            yield sum(len(event.block_hashes) for event in events if type(event) is Stored)


def read_vllm(address):
    """Yield the number of blocks in each batch of vLLM's stream."""
    from vllm.distributed.kv_events import KVEventBatch

    decoder = msgspec.msgpack.Decoder(KVEventBatch)
    sock = zmq.Context.instance().socket(zmq.SUB)
    sock.subscribe(b"")
    sock.connect(address)
    while True:
        batch = decoder.decode(sock.recv_multipart()[2])
        yield sum(len(event.block_hashes) for event in batch.events)


def count_blocks(read, address, received):
    for blocks in read(address):
        received.value += blocks


class Pipeline:
    """A running publisher and reader. `prepare(events)` gives a function that sends them."""

    def __init__(self, prepare, read, address):
        context = multiprocessing.get_context("spawn")
        self.prepare = prepare
        self.received = context.RawValue("q", 0)
        self.reader = context.Process(
            target=count_blocks, args=(read, address, self.received), daemon=True
        )
        self.reader.start()
        # A stream drops what is sent before its reader has connected.
        greet = prepare([random_chain(random.Random(0), 1)])
        while not self.received.value:
            greet()
            self.pause(0.2)
        self.pause(0.5)

    def pause(self, seconds):
        if not self.reader.is_alive():
            raise SystemExit("the subscriber died")
        time.sleep(seconds)

    def blocks_per_second(self, events, seconds):
        send = self.prepare(events)
        size = sum(len(event.block_hashes) for event in events)
        first = self.received.value
        sent = first
        started = time.perf_counter()
        while time.perf_counter() - started < seconds:
            while sent - self.received.value < BATCHES_AHEAD * size:
                send()
                sent += size
            self.pause(SENDER_PAUSE_S)
        while self.received.value < sent:
            self.pause(SENDER_PAUSE_S)
        return (sent - first) / (time.perf_counter() - started)


def measure_stream(rounds, seconds, merge):
    from vllm.distributed.kv_events import BlockStored, KVEventBatch, ZmqEventPublisher

    source = MergingSource() if merge else QueueSource()
    ours = Publisher("tcp://127.0.0.1:0", source, engine_id="benchmark")
    theirs = ZmqEventPublisher(0, "tcp://*:0", buffer_steps=1000)  # Binds VLLM_HOST_IP.

    def send_kvtier(events):
        source.batches.append(events)
        ours.wake()

    def prepare_vllm(events):
        # The fields that vLLM's block pool fills in for a plain prompt.
        stored = [
            BlockStored(
                block_hashes=event.block_hashes,
                parent_block_hash=None,
                token_ids=event.token_ids,
                block_size=BLOCK,
                lora_id=None,
                medium="GPU",
                lora_name=None,
                extra_keys=[None] * len(event.block_hashes),
                group_idx=0,
                kv_cache_spec_kind="full_attention",
            )
            for event in events
        ]
        return partial(theirs.publish, KVEventBatch(time.time(), stored))

    pipelines = {
        "kvtier": Pipeline(lambda events: partial(send_kvtier, events), read_kvtier, ours.address),
        "vllm": Pipeline(prepare_vllm, read_vllm, theirs.get_publisher_config().endpoint),
    }
    results = {}
    rng = random.Random(0)
    for shape, (count, blocks) in SHAPES.items():
        events = [random_chain(rng, blocks) for _ in range(count)]
        best = dict.fromkeys(pipelines, 0)
        for _ in range(rounds):
            for name, pipeline in pipelines.items():
                rate = round(pipeline.blocks_per_second(events, seconds))
                best[name] = max(best[name], rate)
        ratio = round(best["kvtier"] / best["vllm"], 2)
        results[f"blocks a second, {shape}"] = best | {"ratio": ratio}
    for pipeline in pipelines.values():
        pipeline.reader.terminate()
    ours.close()
    theirs.shutdown()
    return results


def fill(blocks, chain_blocks=128):
    """An index of this many blocks, and up to `LOOKUPS` prompts from all over it."""
    index = PrefixIndex()
    rng = random.Random(0)
    prompts = []
    index.apply(Message("engine", CREATED))
    body = random_chain(rng, chain_blocks).token_ids
    chains = blocks // chain_blocks
    for number in range(chains):
        # Keys are chained, so one token of its own makes all of a prompt's blocks distinct.
        tokens = [number, *body[1:]]
        hashes = [rng.getrandbits(64) for _ in range(chain_blocks)]
        index.apply(Message("engine", Stored(hashes, None, tokens, BLOCK, 0, ("gpu",))))
        if number % (chains // LOOKUPS + 1) == 0:
            prompts.append([*tokens, 0])
    rng.shuffle(prompts)
    return index, prompts


def measure_index(rounds):
    indexes = {"10,000 blocks": fill(10_000), "1,000,000 blocks": fill(1_000_000)}
    best = dict.fromkeys(indexes, float("inf"))
    for _ in range(rounds):
        for name, (index, prompts) in indexes.items():
            started = time.perf_counter()
            for number in range(LOOKUPS):
                prompt = prompts[number % len(prompts)]
                assert index.match(prompt)["engine"].tokens == len(prompt) - 1
            microseconds = (time.perf_counter() - started) / LOOKUPS * 1e6
            best[name] = min(best[name], round(microseconds, 1))
    small, large = best.values()
    del indexes

    tracemalloc.start()
    index = fill(1_000_000)[0]
    size = tracemalloc.get_traced_memory()[0] / index.blocks("engine")["gpu"]
    tracemalloc.stop()
    return {
        "microseconds to look up 2,048 tokens": best | {"ratio": round(large / small, 2)},
        "index bytes a block": {"1,000,000 blocks": round(size)},
    }


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--only", choices=["stream", "index"])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=0.5, help="the length of a stream round")
    parser.add_argument("--merge", action="store_true", help="merge kvtier's waiting batches")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1", VLLM_LOGGING_LEVEL="ERROR")
    results = {}
    if options.only != "index":
        results |= measure_stream(options.rounds, options.seconds, options.merge)
    if options.only != "stream":
        results |= measure_index(options.rounds)
    if options.json:
        print(json.dumps(results, indent=2))
        return
    for name, figures in results.items():
        print(f"{name}: " + "; ".join(f"{key} {value:,}" for key, value in figures.items()))


if __name__ == "__main__":
    main()
