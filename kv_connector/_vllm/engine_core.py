"""Hooks on vLLM's engine core.

The core tells a connector of a stop too late, and reports a pause as if it were a reset. It never
says that the engine is idle, or that a pause is over. A core that runs inside its caller's process
also takes empty steps without a break, which starves kvtier's threads.
"""

import functools
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from vllm import envs
from vllm.config import VllmConfig
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.sched.interface import PauseState
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine import EngineCoreRequestType
from vllm.v1.engine.core import EngineCore, EngineCoreProc

_TEARDOWN_SECONDS = 2.0  # What a stop leaves for the workers to end in.
_REST_SECONDS = 0.001  # As long as vLLM's own loop rests.


class BusyLoop(NamedTuple):
    """The `EngineLoop` of an engine core that runs in a process of its own."""

    engine: EngineCoreProc

    def may_step(self) -> bool:
        return self.engine.is_running() and not self.engine.is_scheduler_paused()

    def wake(self) -> None:
        self.engine.input_queue.put_nowait((EngineCoreRequestType.WAKEUP, None))


# A process can have several engines, so each is known by its `KVCacheManager`.
_pausing: set[KVCacheManager] = set()
_shutdown_notices: dict[KVCacheManager, Callable[[], None]] = {}
_stop_notices: dict[KVCacheManager, Callable[[], None]] = {}
_resume_notices: dict[KVCacheManager, Callable[[], None]] = {}
_idle_notices: dict[KVCacheManager, Callable[[BusyLoop], None]] = {}


def is_pausing(blocks: KVCacheManager) -> bool:
    """Whether the reset under way is part of a pause or a sleep, and nobody asked for it."""
    return blocks in _pausing


def stop_seconds(config: VllmConfig) -> float:
    """How long kvtier may take over a stop, for the workers to end before vLLM kills them."""
    allowed = config.shutdown_timeout or envs.VLLM_WORKER_SHUTDOWN_TIMEOUT_SECONDS
    return max(allowed - _TEARDOWN_SECONDS, allowed / 2)


def before_shutdown(blocks: KVCacheManager, notice: Callable[[], None]) -> Callable[[], object]:
    """Call `notice` before the engine with these blocks shuts down. Returns what cancels that."""
    _hook()
    _shutdown_notices[blocks] = notice
    return functools.partial(_shutdown_notices.pop, blocks, None)


def when_told_to_stop(blocks: KVCacheManager, notice: Callable[[], None]) -> Callable[[], object]:
    """Call `notice` before the engine with these blocks finishes or aborts its last requests.

    Returns what cancels that.
    """
    _hook()
    _stop_notices[blocks] = notice
    return functools.partial(_stop_notices.pop, blocks, None)


def after_each_pause(blocks: KVCacheManager, notice: Callable[[], None]) -> Callable[[], object]:
    """Call `notice` whenever the engine with these blocks resumes. Returns what cancels that."""
    _hook()
    _resume_notices[blocks] = notice
    return functools.partial(_resume_notices.pop, blocks, None)


def when_first_idle(
    blocks: KVCacheManager, notice: Callable[[BusyLoop], None]
) -> Callable[[], object]:
    """Call `notice` when the engine with these blocks first idles. Returns what cancels that."""
    _hook()
    _idle_notices[blocks] = notice
    return functools.partial(_idle_notices.pop, blocks, None)


def _only_waits(engine: Any) -> bool:
    """Whether this is one of kvtier's engines, and every request that it has is waiting."""
    scheduler = engine.scheduler
    if getattr(scheduler, "kv_cache_manager", None) not in _shutdown_notices:
        return False
    running, waiting = scheduler.get_request_counts()
    return bool(waiting and not running)


@functools.cache
def _hook() -> None:
    """Wrap the methods of the engine core and its scheduler, once for the process."""
    shutdown: Callable[[EngineCore], None] = EngineCore.shutdown
    clear_caches: Callable[..., None] = EngineCore._reset_caches
    post_step: Callable[[EngineCore, bool], None] = EngineCore.post_step
    going_idle: Callable[[EngineCoreProc], None] = EngineCoreProc._notify_idle_state_callbacks
    goes_on: Callable[[EngineCoreProc], bool] = EngineCoreProc._handle_shutdown
    set_pause_state: Callable[[Scheduler, PauseState], None] = Scheduler.set_pause_state

    @functools.wraps(shutdown)
    def notify_and_shut_down(engine: Any) -> None:
        blocks: Any = getattr(engine.scheduler, "kv_cache_manager", None)
        try:
            if notice := _shutdown_notices.pop(blocks, None):
                notice()
        finally:
            shutdown(engine)

    @functools.wraps(goes_on)
    def notify_and_go_on(engine: Any) -> bool:
        if not engine.is_running():
            blocks: Any = getattr(engine.scheduler, "kv_cache_manager", None)
            if notice := _stop_notices.pop(blocks, None):
                notice()
        return goes_on(engine)

    @functools.wraps(going_idle)
    def notify_and_idle(engine: Any) -> None:
        blocks: Any = getattr(engine.scheduler, "kv_cache_manager", None)
        if notice := _idle_notices.pop(blocks, None):
            notice(BusyLoop(engine))
        going_idle(engine)

    @functools.wraps(clear_caches)
    def clear_for_a_pause(engine: Any, *args: Any, **kwargs: Any) -> None:
        blocks: Any = getattr(engine.scheduler, "kv_cache_manager", None)
        _pausing.add(blocks)
        try:
            clear_caches(engine, *args, **kwargs)
        finally:
            _pausing.discard(blocks)

    @functools.wraps(set_pause_state)
    def set_state_and_notify(scheduler: Any, pause_state: PauseState) -> None:
        set_pause_state(scheduler, pause_state)
        notice = _resume_notices.get(scheduler.kv_cache_manager)
        if notice and pause_state == PauseState.UNPAUSED:
            notice()

    @functools.wraps(post_step)
    def post_step_and_rest(engine: Any, model_executed: bool) -> None:
        post_step(engine, model_executed)
        # A core in its caller's process takes empty steps back to back. Each time that one of
        # kvtier's threads let go of the interpreter's lock, it would wait 5 ms to get it back, and
        # those threads do the very work that the requests are waiting for.
        if not model_executed and not isinstance(engine, EngineCoreProc) and _only_waits(engine):
            time.sleep(_REST_SECONDS)

    Scheduler.set_pause_state = set_state_and_notify  # type: ignore[method-assign, assignment]
    EngineCore.post_step = post_step_and_rest  # type: ignore[method-assign, assignment]
    EngineCore._reset_caches = clear_for_a_pause  # type: ignore[method-assign, assignment]
    EngineCore.shutdown = notify_and_shut_down  # type: ignore[method-assign]
    EngineCoreProc._handle_shutdown = notify_and_go_on
    EngineCoreProc._notify_idle_state_callbacks = notify_and_idle
