"""The worker's half of the connector."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.v1 import base
from vllm.v1.kv_cache_interface import KVCacheConfig

from ..tiering._build import CacheWorker, Settings, start_worker
from ..tiering._config import SetupError
from ..tiering._disk.spec import DiskSpec
from ..tiering._runtime import LoadResult, Receipt, Runtime, Step, WorkerInfo, log
from ..tiering._scheduler import Purge
from ..tiering._worker.copy.device import TorchDevice
from ._lulls import WeightsUse
from ._siblings import is_behind_others, order_warning, refuse_split_hits
from ._vllm.cache_groups import layers_by_group
from ._vllm.facts import worker_facts
from ._vllm.loading import digests_for, loaded_weights
from ._vllm.model_tensors import WorkerModel
from ._vllm.releases import release
from ._vllm.worker_hooks import cluster_host, hook_worker, outer_flag
from ._weights.adapters import Loaded
from ._weights.folders import digest_folder, locate
from ._weights.reads import Weights
from ._weights.watch import WeightWatch


@dataclass
class Handshake(base.KVConnectorHandshakeMetadata):
    info: WorkerInfo
    replicas: int  # How many neighbouring tensor-parallel ranks hold the same bytes.
    facts: dict[str, Any]
    weights: Weights
    stores: dict[str, list[dict[str, Any]]]  # The markers by which old stores are recognised.
    is_behind_others: bool  # Only a worker sees the `MultiConnector` that it is in.


@dataclass
class StepPlan(base.KVConnectorMetadata):
    step: Step
    weights_use: WeightsUse = WeightsUse.NONE


@dataclass
class LoadResults(base.KVConnectorWorkerMetadata):
    results: list[LoadResult]

    def aggregate(self, other: base.KVConnectorWorkerMetadata) -> "LoadResults":
        assert isinstance(other, LoadResults)
        return LoadResults(self.results + other.results)


class WorkerHalf:
    """Turns vLLM's worker hooks into calls to a `CacheWorker`. The model's thread owns it."""

    def __init__(
        self, runtime: Runtime, config: VllmConfig, caches: KVCacheConfig, settings: Settings
    ) -> None:
        outer = outer_flag(config)
        self._outer = outer
        # An inner connector cannot change this policy.
        if outer and outer["kv_load_failure_policy"] != "recompute":
            raise SetupError(
                "kvtier: inside another connector, a damaged block would fail its request:"
                ' add "kv_load_failure_policy": "recompute" to the outer --kv-transfer-config'
            )
        if outer:
            refuse_split_hits(outer)
        self._runtime = runtime
        self._config = config
        self._caches = caches
        self._settings = settings
        self._handshake: Handshake | None = None
        self._worker: CacheWorker | None = None
        self._watch: WeightWatch | None = None
        self._owes_sample = False
        self._begun = 0  # The number of the last step that the `CacheWorker` was given.
        self._broken: str | None = None  # Why this worker has stopped copying until a restart.
        runtime.on_close(hook_worker(config, self))
        warning = order_warning(outer) if outer else None
        if warning and self._is_first():
            log.warning("kvtier: %s", warning)

    def register(self, tensors: dict[str, torch.Tensor], make_device: type[TorchDevice]) -> None:
        config = self._config
        caches = self._caches
        settings = self._settings
        layers = layers_by_group(caches, tensors)
        device = make_device(layers)
        self._runtime.on_close(device.close)
        self._worker = start_worker(self._runtime, device, device.block_bytes, cluster_host(config))
        self._handshake = Handshake(
            self._worker.info(),
            caches.kv_tp_replicas,
            worker_facts(config, caches, layers),
            loaded_weights(config, settings.lasting),
            settings.of(DiskSpec).markers(),
            is_behind_others(self._outer or {}),
        )

    def before_handshake(self, worker: Any) -> None:
        if self._worker and self._settings.common.host_size and not self._watch:
            model = WorkerModel(worker, self._config.parallel_config)
            self._watch = WeightWatch(model, self._runtime.now)
            self._worker.watch_weights(self._watch.check)

    def handshake(self) -> Handshake:
        assert self._handshake is not None
        if self._settings.common.host_size and not self._watch:
            raise SetupError("kvtier: this worker class hides its weights: use vLLM's own")
        return self._handshake

    def before_step(self, metadata: Any) -> None:
        if self._worker and isinstance(metadata, StepPlan) and metadata.step.number > self._begun:
            self._begun = metadata.step.number
            self._worker.begin_step(metadata.step, block_host=bool(self._outer))

    def before_forward(self, plan: StepPlan) -> None:
        """Begin a step from the first hook that vLLM gives a connector.

        On older vLLM releases, `before_step` has already been called for this step.
        """
        is_late = not release.CALLS_CONNECTOR_BEFORE_WRITING and plan.step.number > self._begun
        if is_late and self._caches.needs_kv_cache_zeroing:
            self._break("this worker class overwrites blocks before kvtier can copy them")
        self.before_step(plan)
        if self._watch and plan.weights_use is not WeightsUse.NONE:
            self._watch.resume()
            self._owes_sample |= plan.weights_use is WeightsUse.AFTER_LULL

    def after_forward(self) -> None:
        """Check a sample of the weights if one is due. The device is busy, so it delays nothing."""
        if self._watch and self._owes_sample and not self._watch.is_paused:
            self._owes_sample = False
            self._watch.sample()

    def finished_loads(self) -> list[LoadResult]:
        return self._worker.finished_loads() if self._worker else []

    def set_asleep(self, asleep: bool) -> None:
        if self._worker and asleep:
            self._worker.suspend("the cache tensors are unmapped")
        elif self._worker and not self._broken:
            self._worker.resume()

    def after_weights_update(self) -> None:
        if self._watch:
            self._watch.resume()

    def before_weights_move(self, are_rewritten: bool) -> None:
        if self._watch:
            self._watch.pause()
            if are_rewritten:
                self._watch.note_rewrite()
            self._owes_sample = True
        if self._worker and not self._worker.doubt_weights():
            self._break("the weights may change, and the scheduler did not answer")

    def adapter_loaded(self, load: Loaded) -> None:
        """Tell the scheduler that an adapter was loaded, and block until it answers.

        The scheduler may be on another machine, with other files at that path. If so, and if blocks
        can outlast the engine, this worker also sends the digest of its own files.
        """
        if self._settings.lasting and load.from_files and cluster_host(self._config):
            try:
                path = locate(load.path) or Path(load.path)
                load = load._replace(digest=digest_folder(path, digests_for(self._config)))
            except OSError:
                load = load._replace(from_files=False)
        if self._worker and not self._worker.tell("adapter_loaded", load):
            self._break("an adapter was loaded, and the scheduler did not answer")

    def wait_until_stored(self, seconds: float) -> bool:
        assert self._worker is not None
        return not self._is_first() or self._worker.flush(seconds).is_whole

    def purge(self, purge: Purge, seconds: float) -> list[Receipt]:
        assert self._worker is not None
        return self._worker.purge(purge, seconds) if self._is_first() else []

    def _is_first(self) -> bool:
        """Whether this is the worker that sends the engine's flushes and purges to the manager.

        Only one may, because a flush reports the blocks lost since the last flush. A second flush
        would find that count reset.
        """
        parallel = self._config.parallel_config
        return bool(parallel.rank % parallel.world_size == 0)

    def _break(self, reason: str) -> None:
        """Fail all of this worker's stores and loads until a restart."""
        if self._worker and not self._broken:
            log.error("kvtier: off until a restart: %s", reason)
            self._broken = reason
            self._worker.suspend(reason)
