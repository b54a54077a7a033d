"""A hook on vLLM's engine core, which stops the workers before it tells a connector to stop."""

import functools
from collections.abc import Callable
from typing import Any

from vllm import envs
from vllm.config import VllmConfig
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.engine.core import EngineCore

_TEARDOWN_SECONDS = 2.0
_notices: dict[KVCacheManager, Callable[[], None]] = {}


def stop_seconds(config: VllmConfig) -> float:
    """How long a stop may take, before vLLM kills the engine. The workers need some of that."""
    allowed = config.shutdown_timeout or envs.VLLM_WORKER_SHUTDOWN_TIMEOUT_SECONDS
    return max(allowed - _TEARDOWN_SECONDS, allowed / 2)


def before_shutdown(blocks: KVCacheManager, notice: Callable[[], None]) -> Callable[[], object]:
    """`blocks` tells the engine from others in its process. Returns what undoes it."""
    _hook()
    _notices[blocks] = notice
    return functools.partial(_notices.pop, blocks, None)


@functools.cache
def _hook() -> None:
    shutdown: Callable[[EngineCore], None] = EngineCore.shutdown

    @functools.wraps(shutdown)
    def notify_and_shut_down(engine: Any) -> None:
        blocks: Any = getattr(engine.scheduler, "kv_cache_manager", None)
        try:
            _notices.pop(blocks, lambda: None)()
        finally:
            shutdown(engine)

    EngineCore.shutdown = notify_and_shut_down  # type: ignore[method-assign]
