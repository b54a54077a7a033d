"""The engine thread's time for each step of vLLM's real scheduler, with and without kvtier.

    python -m benchmarks.steps [PROMPT_TOKENS OUTPUT_TOKENS]

64 requests run at all times, and nothing is reused, so every block is stored and none is hit.
There is no model. kvtier's own threads run as they do in an engine, but only this thread's time
is counted: scheduling, the connector's hooks on both sides, and taking in the output.
"""

import itertools
import os
import random
import sys
import tempfile
import time

os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1", VLLM_LOGGING_LEVEL="ERROR")

import torch
from vllm import SamplingParams
from vllm.config import KVEventsConfig, KVTransferConfig
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1 import base
from vllm.utils.hashing import sha256
from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.kv_cache_interface import KVCacheLayout
from vllm.v1.outputs import KVConnectorOutput, ModelRunnerOutput
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager
from vllm.v1.worker.utils import allocate_kv_cache

from kvtier.cli._bench.timing import race
from tests.rig import shapes

RUNNING, STEPS, BLOCK = 64, 250, 64


class Worker:
    def execute_model(self, scheduler_output):
        """kvtier hooks this."""


class Nothing(base.KVConnectorBase_V1, base.SupportsHMA):
    def get_num_new_matched_tokens(self, *_):
        return 0, False

    def build_connector_meta(self, _):
        return base.KVConnectorMetadata()

    def request_finished_all_groups(self, *_):
        return False, None

    def nothing(self, *_, **__):
        pass

    start_load_kv = wait_for_layer_load = save_kv_layer = nothing
    wait_for_save = update_state_after_alloc = nothing


class Engine:
    def __init__(self, lengths, settings=None, vllm_events=False):
        blocks = 2 * RUNNING * sum(lengths) // BLOCK
        setup = shapes.Setup(
            block_size=BLOCK, asynchronous=True, step_tokens=8192, most_requests=RUNNING
        )
        setup = setup.but(longest=sum(lengths) + 1, device_blocks=blocks, vllm_events=False)
        config = shapes.engine_config(setup, 0)
        config.parallel_config.worker_cls = f"{__name__}.Worker"
        if vllm_events:
            config.kv_events_config = KVEventsConfig(True, endpoint=f"ipc://@vllm-{os.getpid()}")
        config.kv_transfer_config = KVTransferConfig(
            kv_connector="Nothing" if settings is None else "KVTierConnector",
            kv_connector_module_path=__name__ if settings is None else "kvtier.kv_connector",
            kv_role="kv_both",
            kv_connector_extra_config={"host_size": 2 * blocks * 4096} | (settings or {}),
        )
        caches, size = shapes.cache_config(setup, config, 0)
        self.worker = KVConnectorFactory.create_connector(
            config, base.KVConnectorRole.WORKER, caches
        )
        tensors = allocate_kv_cache(caches, torch.device("cpu"), KVCacheLayout[setup.layout])
        self.worker.register_kv_caches(tensors)
        self.scheduler = AsyncScheduler(
            config, caches, StructuredOutputManager(config), size, size, collect_stats=True
        )
        if info := self.worker.get_handshake_metadata():
            self.scheduler.connector.set_xfer_handshake_metadata_pp_aware({(0, 0): info})
        self._lengths, self._names, self._rng = lengths, itertools.count(), random.Random(0)
        self._previous = None
        self.microseconds_a_step(6 * lengths[1], pause=0)  # Until the tiers are full, and evict.

    def microseconds_a_step(self, steps=STEPS, pause=0.002):
        total = 0.0
        for _ in range(steps):
            while len(self.scheduler.requests) < RUNNING:
                self.scheduler.add_request(self._request())
            started = time.thread_time()
            self._step()
            total += time.thread_time() - started
            time.sleep(pause)  # The model's turn, in which other threads can run.
        return total / steps * 1e6

    def _step(self):
        plan, worker = self.scheduler.schedule(), self.worker
        worker.handle_preemptions(plan.kv_connector_metadata)
        worker.get_transfer_results(plan.finished_req_ids)
        report = KVConnectorOutput(kv_connector_worker_meta=worker.build_connector_worker_meta())
        names, requests = list(plan.num_scheduled_tokens), self.scheduler.requests
        sampled = [[] if requests[name].is_prefill_chunk else [7] for name in names]
        if self._previous:
            self.scheduler.update_from_output(*self._previous)
        output = ModelRunnerOutput(names, sampled_token_ids=sampled, kv_connector_output=report)
        self._previous = plan, output

    def _request(self):
        prompt, output = self._lengths
        sampling = SamplingParams(
            max_tokens=self._rng.randint(output // 2, output), ignore_eos=True
        )
        tokens = self._rng.choices(range(500), k=prompt)
        hasher = get_request_block_hasher(BLOCK, sha256)
        return Request(str(next(self._names)), tokens, sampling, None, block_hasher=hasher)


def main(lengths):
    init_none_hash(sha256)
    with tempfile.TemporaryDirectory() as folder:
        disk = {"disk_path": folder, "disk_size": "64MiB", "flush": "thread"}
        engines = {
            "a connector that does nothing": Engine(lengths),
            "the same, with vLLM's events": Engine(lengths, vllm_events=True),
            "kvtier, host": Engine(lengths, {}),
            "kvtier, host and events": Engine(lengths, {"events_endpoint": f"ipc://@{folder}"}),
            "kvtier, host and disk": Engine(lengths, disk),
        }
        contenders = {name: engine.microseconds_a_step for name, engine in engines.items()}
        for figure in race("step", "µs", contenders, rounds=7):
            spread = f"{figure.least:.0f} to {figure.most:.0f}"
            print(f"{figure.who:32} {figure.median:5.0f} µs ({spread})  {figure.ratio:.2f}")
        for engine in engines.values():
            engine.scheduler.shutdown()
            engine.worker.shutdown()


if __name__ == "__main__":
    main(tuple(map(int, sys.argv[1:])) or (256, 512))
