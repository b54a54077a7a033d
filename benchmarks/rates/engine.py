"""An engine whose GPU is a clock: a step only takes time, and a block is one page of 4 KiB."""

import gc
import itertools
import random
import time
from collections import Counter
from typing import NamedTuple

import torch
from vllm import SamplingParams
from vllm.config import KVTransferConfig
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1 import base
from vllm.utils.hashing import sha256
from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.kv_cache_interface import KVCacheLayout
from vllm.v1.outputs import KVConnectorOutput, ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus
from vllm.v1.structured_output import StructuredOutputManager
from vllm.v1.worker.utils import allocate_kv_cache

from tests.inside import Inside
from tests.rig import shapes

SLOT = 4096


class Gpu(NamedTuple):
    """A step takes as long as its tokens do, and no less than `step_seconds`."""

    step_seconds: float
    tokens_a_second: float


H100 = Gpu(0.010, 32_000)
INSTANT = Gpu(0.0, float("inf"))


class Worker:
    def execute_model(self, scheduler_output):
        """kvtier hooks this on older releases."""

    def sleep(self, level=1):
        """kvtier hooks this, to stop checking the weights."""

    def get_kv_connector_handshake_metadata(self):
        """kvtier hooks this, to find the model."""

    def get_model(self):
        return torch.nn.Module()

    def get_draft_model(self):
        return None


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


def prompt(seed, tokens):
    return list(random.Random(seed).randbytes(tokens))


def disk(folder, blocks, **settings):
    size = blocks * (SLOT + 8000) + (1 << 20)
    return {"disk_path": str(folder), "disk_size": size, "flush": "thread"} | settings


class Engine:
    """Without `settings` it has a connector that does nothing. Use it in a `with` block."""

    def __init__(self, block, device_tokens, host_tokens=0, settings=None, gpu=INSTANT, **options):
        setup = shapes.Setup(
            block_size=block, asynchronous=True, step_tokens=8192, most_requests=256
        )
        setup = setup.but(device_blocks=device_tokens // block, vllm_events=False)
        setup = setup.but(**{"longest": device_tokens - block} | options)
        config = shapes.engine_config(setup, 0)
        config.parallel_config.worker_cls = f"{__name__}.Worker"
        host = {"host_size": host_tokens // block * len(setup.groups) * SLOT}
        config.kv_transfer_config = KVTransferConfig(
            kv_connector="Nothing" if settings is None else "KVTierConnector",
            kv_connector_module_path=__name__ if settings is None else "kvtier.kv_connector",
            kv_role="kv_both",
            kv_connector_extra_config=host | (settings or {}),
        )
        caches, size = shapes.cache_config(setup, config, 0)
        role = base.KVConnectorRole.WORKER
        self.worker = KVConnectorFactory.create_connector(config, role, caches)
        tensors = allocate_kv_cache(caches, torch.device("cpu"), KVCacheLayout[setup.layout])
        self.worker.register_kv_caches(tensors)
        self.scheduler = AsyncScheduler(
            config, caches, StructuredOutputManager(config), size, size, collect_stats=True
        )
        Worker().get_kv_connector_handshake_metadata()
        if info := self.worker.get_handshake_metadata():
            self.scheduler.connector.set_xfer_handshake_metadata_pp_aware({(0, 0): info})
            self.cache = Inside.of_connector(self.scheduler.connector)
        init_none_hash(sha256)
        self.block = block
        self.gpu = gpu
        # By request: a time, and seconds after that.
        self.arrived = {}
        self.first_token = {}
        self.step_costs = []  # The engine thread's CPU time for each step.
        self._names = itertools.count()
        self._hasher = get_request_block_hasher(block, sha256)
        self._in_flight = None
        self._gpu_free_at = 0.0
        gc.collect()
        gc.freeze()  # As vLLM does after start-up.

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.scheduler.shutdown()
        self.worker.shutdown()
        gc.unfreeze()

    @property
    def totals(self):
        return self.cache.manager.totals() if hasattr(self, "cache") else Counter()

    @property
    def busy(self):
        return bool(self._in_flight) or self.scheduler.has_requests()

    def request(self, tokens, outputs=1):
        """vLLM hashes a prompt on another thread, so this is apart from `submit`."""
        sampling = SamplingParams(max_tokens=outputs, ignore_eos=True)
        return Request(str(next(self._names)), tokens, sampling, None, block_hasher=self._hasher)

    def submit(self, request):
        self.arrived[request.request_id] = time.monotonic()
        started = time.thread_time()
        self.scheduler.add_request(request)
        self.step_costs.append(time.thread_time() - started)
        return request.request_id

    def abort(self, name):
        self.scheduler.finish_requests(name, RequestStatus.FINISHED_ABORTED)

    def serve(self, prompts, outputs=1):
        """All at once. Gives each one's time to its first token."""
        requests = [self.request(tokens, outputs) for tokens in prompts]
        names = [self.submit(request) for request in requests]
        self.drain()
        return [self.first_token[name] for name in names]

    def drain(self):
        while self.busy:
            self.step()

    def forget(self, host=False):
        """Empty the device, once all that it holds is in the tiers below."""
        if self.cache.writer:
            self.cache.flush(600)
        else:
            self.cache.copy_device_to_host()
        while self.cache.offloader.arriving:
            time.sleep(0.01)
        assert self.scheduler.reset_prefix_cache()
        if host:
            self.cache.forget()

    def step(self):
        """Dispatch a step, and then take the output of the one before."""
        started = time.thread_time()
        before = self._in_flight
        self._in_flight = self._dispatch() if self.scheduler.has_requests() else None
        if before:
            plan, sampled, due = before
            if (wait := due - time.monotonic()) > 0:
                time.sleep(wait)
            self._collect(plan, sampled)
        self.step_costs.append(time.thread_time() - started)

    def _dispatch(self):
        plan = self.scheduler.schedule()
        requests = self.scheduler.requests
        if hasattr(self, "cache"):  # The hook on `Worker` would reach every engine in this process.
            self.worker._worker.before_step(plan.kv_connector_metadata)
        self.worker.handle_preemptions(plan.kv_connector_metadata)
        sampled = [[] if requests[n].is_prefill_chunk else [7] for n in plan.num_scheduled_tokens]
        tokens = plan.total_num_scheduled_tokens
        gpu = self.gpu
        # vLLM sleeps for a millisecond after a step with nothing to compute.
        seconds = max(gpu.step_seconds, tokens / gpu.tokens_a_second) if tokens else 0.001
        self._gpu_free_at = max(self._gpu_free_at, time.monotonic()) + seconds
        return plan, sampled, self._gpu_free_at

    def _collect(self, plan, sampled):
        loads = self.worker.get_transfer_results(plan.finished_req_ids)
        report = KVConnectorOutput(
            finished_recving=loads.finished_recving,
            failed_recving=loads.failed_recving,
            kv_connector_worker_meta=self.worker.build_connector_worker_meta(),
        )
        names = list(plan.num_scheduled_tokens)
        output = ModelRunnerOutput(names, sampled_token_ids=sampled, kv_connector_output=report)
        batches = self.scheduler.update_from_output(plan, output)
        now = time.monotonic()
        if len(self.first_token) < len(self.arrived):
            for name in {news.request_id for batch in batches.values() for news in batch.outputs}:
                self.first_token.setdefault(name, now - self.arrived[name])
