"""The worker: vLLM's GPU worker, without a device to probe, profile or warm up."""

# This import comes first. It replaces torch's streams and events, which later imports bind.
import vllm.v1.worker.cpu.shm  # noqa: F401

# isort: split

import os
from collections.abc import Collection

import torch
from vllm.device_allocator.sleep_mode_backend import SleepModeBackend
from vllm.platforms import current_platform
from vllm.utils.torch_utils import set_random_seed
from vllm.v1.worker.gpu_worker import Worker, init_worker_distributed_environment
from vllm.v1.worker.worker_base import CompilationTimes

from ...kv_connector._vllm.releases import release
from ._kernels import replace_kernels

# The default KV cache holds this many requests of full length, within this many bytes.
_CACHED_REQUESTS = 8
_CACHE_BYTES = 1 << 30


class _KeepMemory(SleepModeBackend):
    """A sleep that discards the KV and keeps the weights, which have nowhere to move to."""

    def __init__(self, caches: list[torch.Tensor]) -> None:
        self._caches = caches

    def suspend(self, discardable: Collection[int] = ()) -> None:
        self.discard(("kv_cache",))

    def resume(self, tags: list[str] | None = None) -> None:
        pass

    @torch.inference_mode()
    def discard(self, tags: tuple[str, ...]) -> None:
        # A GPU loses its KV, so whatever counts on the old bytes must fail here too.
        if "kv_cache" in tags:
            for cache in self._caches:
                cache.zero_()


class CpuHostWorker(Worker):
    """vLLM's GPU worker, with its tensors in host memory."""

    def init_device(self) -> None:
        self.device = torch.device("cpu")
        replace_kernels()
        # A few layers compile themselves even in eager mode, which needs a C++ compiler.
        torch.compiler.set_stance("force_eager")
        # The CPU communicator tells by this which ranks belong to one engine.
        os.environ["VLLM_DIST_IDENT"] = self.distributed_init_method
        init_worker_distributed_environment(
            self.vllm_config,
            self.rank,
            self.distributed_init_method,
            self.local_rank,
            current_platform.dist_backend,
        )
        set_random_seed(self.model_config.seed)
        self._init_workspace_and_model_runner()

    def load_model(self, *, load_dummy_weights: bool = False) -> None:
        threads = torch.get_num_threads()
        super().load_model(load_dummy_weights=load_dummy_weights)
        # vLLM has just dropped to one thread, expecting a GPU to do the arithmetic.
        if "OMP_NUM_THREADS" not in os.environ:
            torch.set_num_threads(max(1, threads // self.parallel_config.world_size))

    def determine_available_memory(self) -> int:
        if self.cache_config.kv_cache_memory_bytes is not None:
            return self.cache_config.kv_cache_memory_bytes
        layers = getattr(self, release.LAYERS_CALL)().values()
        request_bytes: int = sum(layer.max_memory_usage_bytes(self.vllm_config) for layer in layers)
        wanted = min(_CACHED_REQUESTS * request_bytes, _CACHE_BYTES)
        # vLLM refuses a cache that cannot hold one request. The margin is for padded groups.
        least = request_bytes * 5 // 4
        return max(wanted, least)

    def compile_or_warm_up_model(self) -> CompilationTimes:
        set_random_seed(self.model_config.seed, self.parallel_config.data_parallel_index)
        return CompilationTimes(language_model=0.0, encoder=0.0)

    @property
    def sleep_mode_backend(self) -> SleepModeBackend:
        return _KeepMemory(self.model_runner.kv_caches)

    def sleep(self, level: int = 1) -> None:
        # The base class asserts that free memory has not shrunk, which any process could upset.
        self.discard(("kv_cache",))
