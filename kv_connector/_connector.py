"""The class that vLLM builds, once in the scheduler and once in each worker. It only delegates."""

from collections import Counter
from typing import Any, cast

import torch
from vllm.config import KVTransferConfig, VllmConfig
from vllm.distributed.kv_events import KVCacheEvent
from vllm.distributed.kv_transfer.kv_connector.v1 import base
from vllm.v1.core.kv_cache_manager import KVCacheBlocks, KVCacheManager
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.metrics.cache_hit_source import CacheHitSource
from vllm.v1.outputs import KVConnectorOutput
from vllm.v1.request import Request

from ..tiering._build import parse_settings
from ..tiering._runtime import LoadResult, Runtime, log
from ..tiering._worker.copy.device import TorchDevice
from ._metrics import Metrics, Reporter, Reports
from ._off_switch import OffSwitch
from ._scheduler import SchedulerHalf
from ._startup import describe_engine
from ._vllm.cache_groups import read_shape
from ._vllm.event_privacy import refuse_open_stream
from ._vllm.loading import log_like_vllm, require_plugin
from ._vllm.releases import release
from ._worker import Handshake, LoadResults, StepPlan, WorkerHalf


class KVTierConnector(base.KVConnectorBase_V1, base.SupportsHMA):
    """vLLM's connector, for the scheduler or one worker. Only the thread that built it calls it."""

    # A simulation puts its own time, threads and streams here.
    _runtime_type: type[Runtime] = Runtime
    _device_type: type[TorchDevice] = TorchDevice

    _scheduler: SchedulerHalf
    _switch: OffSwitch
    _reporter: Reporter | None = None
    _worker: WorkerHalf

    def __init__(
        self, vllm_config: VllmConfig, role: base.KVConnectorRole, kv_cache_config: KVCacheConfig
    ) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        log_like_vllm()
        release.share_handshakes()
        transfer = self._kv_transfer_config
        self._settings = parse_settings(transfer.kv_connector_extra_config)
        refuse_open_stream(vllm_config, self._settings)
        self._shape = read_shape(vllm_config, kv_cache_config)
        self._runtime = self._runtime_type()
        self._results: list[LoadResult] = []
        if role is base.KVConnectorRole.WORKER:
            self._worker = WorkerHalf(self._runtime, vllm_config, kv_cache_config, self._settings)
        elif transfer.kv_load_failure_policy != "recompute":
            # The scheduler reads it just after this returns.
            transfer.kv_load_failure_policy = "recompute"
            log.info("kvtier: set kv_load_failure_policy to recompute, so a failed load is a miss")

    @classmethod
    def kv_cache_access(cls, kv_transfer_config: KVTransferConfig) -> Any:
        # vLLM asks this before it loads the model, which is the time to object to a setting.
        if parse_settings(kv_transfer_config.kv_connector_extra_config).lasting:
            require_plugin()
        return super().kv_cache_access(kv_transfer_config)

    @classmethod
    def supports_lookahead_block_hashes(cls, kv_transfer_config: KVTransferConfig) -> bool:
        return True

    @classmethod
    def only_restores_canonical_kv(cls, kv_transfer_config: KVTransferConfig) -> bool:
        return True

    @classmethod
    def supports_checkpoint(cls, vllm_config: VllmConfig) -> bool:
        # A restored process would have lost its locks, sockets, actors and pinned memory.
        return False

    @property
    def requires_kv_delivery(self) -> bool:
        return False

    @property
    def has_unordered_loads(self) -> bool:
        # Each load waits for earlier steps, so vLLM need not hold an output back for its drafter.
        return False

    @property
    def supports_transfer_polling(self) -> bool:
        return True

    def shutdown(self) -> None:
        self._runtime.close()

    # In the scheduler.

    def set_xfer_handshake_metadata_pp_aware(self, metadata: dict[tuple[int, int], Any]) -> None:
        if self._reporter:  # vLLM calls this again each time that it wakes from sleep.
            return
        config = self._vllm_config
        blocks = self._kv_cache_manager
        assert isinstance(blocks, KVCacheManager)
        engine = describe_engine(config, blocks.kv_cache_config, self._shape, metadata)
        self._scheduler = SchedulerHalf(self._runtime, config, self._settings, engine, blocks)
        self._scheduler.is_behind_others = any(h.is_behind_others for h in metadata.values())
        self._switch = OffSwitch(self._scheduler)
        self._reporter = Reporter(self._runtime, self._scheduler.manager)

    def on_new_request(self, request: Request) -> None:
        self._switch.run(None, self._scheduler.add_request, request)

    def may_load_async(self, request: Request) -> bool:
        return self._switch.run(False, self._scheduler.expects_load, request)

    def get_num_new_matched_tokens(
        self, request: Request, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        miss = cast(int | None, 0)
        tokens = self._switch.run(miss, self._scheduler.look_up, request, num_computed_tokens)
        return tokens, bool(tokens)

    def update_state_after_alloc(
        self, request: Request, blocks: KVCacheBlocks, num_external_tokens: int
    ) -> None:
        if num_external_tokens:
            self._switch.promised.append(request.request_id)
        self._switch.run(None, self._scheduler.allocated, request, num_external_tokens)

    def get_external_cache_hit_sources(
        self, request: Request, num_external_tokens: int
    ) -> dict[CacheHitSource, int]:
        sources = Counter[CacheHitSource]()
        for name, tokens in self._scheduler.sources(request).items():
            sources[self._vllm_source(name)] += tokens
        # vLLM wants the sum to be right, also if it has cut the hit short.
        if sources.total() != num_external_tokens:
            return {CacheHitSource.EXTERNAL_UNSPECIFIED: num_external_tokens}
        return {source: tokens for source, tokens in sources.items() if tokens > 0}

    def _vllm_source(self, tier: str) -> CacheHitSource:
        for spec in self._settings.specs:
            if spec.name == tier:
                return CacheHitSource[spec.vllm_source]
        return CacheHitSource.HOST

    def build_connector_meta(self, scheduler_output: SchedulerOutput) -> StepPlan:
        scheduled = scheduler_output.num_scheduled_tokens
        use = self._scheduler.lulls.plan_step(computes=bool(scheduled))
        preempted = scheduler_output.preempted_req_ids or ()
        return StepPlan(self._switch.plan_step(scheduled, preempted), use)

    def update_connector_output(self, connector_output: KVConnectorOutput) -> None:
        reported = connector_output.kv_connector_worker_meta
        over = connector_output.finished_recving
        if connector_output.invalid_block_ids:
            self._switch.run(None, self._scheduler.others_failed)
        if reported or over:
            results = reported.results if isinstance(reported, LoadResults) else ()
            self._switch.run(None, self._scheduler.loads_reported, results, over or ())

    def take_events(self) -> list[KVCacheEvent]:
        # It is the one hook that vLLM calls once for every step that returns.
        return self._switch.run([], self._scheduler.step_returned)

    def has_pending_push_work(self) -> bool:
        return self._reporter is not None and self._scheduler.idle_steps.wants_step()

    def request_finished(
        self, request: Request, block_ids: Any
    ) -> tuple[bool, dict[str, Any] | None]:
        return False, self._switch.run(None, self._scheduler.finished, request)

    request_finished_all_groups = request_finished

    def reset_cache(self) -> bool:
        return self._scheduler.reset_tiers()

    def get_kv_connector_stats(self) -> Reports | None:
        return self._switch.run(None, self._reporter.after_step) if self._reporter else None

    # In a worker.

    def register_kv_caches(self, kv_caches: dict[str, torch.Tensor]) -> None:
        self._worker.register(kv_caches, self._device_type)

    def get_handshake_metadata(self) -> Handshake:
        return self._worker.handshake()

    def handle_preemptions(self, kv_connector_metadata: base.KVConnectorMetadata) -> None:
        assert isinstance(kv_connector_metadata, StepPlan)
        self._worker.before_forward(kv_connector_metadata)

    def get_transfer_results(self, finished_req_ids: set[str]) -> base.KVConnectorTransferResults:
        results = self._worker.finished_loads()
        self._results += results
        return base.KVConnectorTransferResults(
            finished_recving={result.request for result in results},
            failed_recving={result.request for result in results if result.failures},
        )

    def build_connector_worker_meta(self) -> LoadResults | None:
        results = self._results
        self._results = []
        return LoadResults(results) if results else None

    def unregister_kv_caches(self) -> None:
        self._worker.set_asleep(True)

    def restore_kv_caches(self) -> None:
        self._worker.set_asleep(False)

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        """Loads have already started, ahead of the forward pass that they overlap."""

    def wait_for_layer_load(self, layer_name: str) -> None:
        """Whole blocks move between steps. Full CUDA graphs would skip a hook for each layer."""

    def save_kv_layer(self, layer_name: str, kv_layer: Any, attn_metadata: Any, **_: Any) -> None:
        """Blocks are stored whole and between steps, so nothing is saved for a layer."""

    def wait_for_save(self) -> None:
        """Wait for nothing, since only a step that overwrites a block waits for its copy.

        kvtier uses this hook, which follows the forward pass, to sample the weights.
        """
        self._worker.after_forward()

    # In the API server.

    @classmethod
    def build_kv_connector_stats(cls, data: dict[str, Any] | None = None) -> Reports:
        return Reports(data or {})

    @classmethod
    def build_prom_metrics(cls, *args: Any, **kwargs: Any) -> Metrics:
        return Metrics(*args, **kwargs)
