"""Hooks on vLLM's worker class, for things that no connector method is told in time."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, Protocol

from vllm.config import VllmConfig, get_current_vllm_config_or_none
from vllm.utils.import_utils import resolve_obj_by_qualname
from vllm.utils.network_utils import get_ip

from ...tiering._runtime import Receipt
from ...tiering._scheduler import Purge
from .._weights.adapters import Loaded
from .releases import release
from .request import adapter_of

_WEIGHT_UPDATES = (
    "reload_weights",
    "reset_weights",
    "start_weight_update",
    "start_draft_weight_update",
    "finish_weight_update",
)
# When one of these returns, all the weights are in place.
_WHOLE_UPDATES = ("reload_weights", "finish_weight_update")


class Listener(Protocol):
    def before_step(self, metadata: Any) -> None:
        """Called on releases that write to reused blocks before they call any connector method."""

    def before_handshake(self, worker: Any) -> None:
        """Called with vLLM's worker once its model is ready. No connector method gets the model."""

    def before_weights_move(self, are_rewritten: bool) -> None:
        """The weights are about to be unmapped or rewritten. A check tells if they changed."""

    def after_weights_update(self) -> None:
        """All the weights have been written, so they are in place."""

    def adapter_loaded(self, load: Loaded) -> None:
        """A LoRA adapter has been read, and no step has used it yet."""

    def wait_until_stored(self, seconds: float) -> bool: ...

    def purge(self, purge: Purge, seconds: float) -> list[Receipt]: ...


def hook_worker(config: VllmConfig, listener: Listener) -> Callable[[], None]:
    """Wrap the methods of the engine's worker class. Returns a function that undoes that."""
    worker: Any = resolve_obj_by_qualname(config.parallel_config.worker_cls)
    undo = contextlib.ExitStack()

    def replace(name: str, method: Callable[..., Any], owner: type = worker) -> None:
        own = vars(owner).get(name)
        if own:
            undo.callback(setattr, owner, name, own)
        else:  # The method is inherited, or new.
            undo.callback(delattr, owner, name)
        setattr(owner, name, method)

    def precede(
        name: str, notice: Callable[..., None], then: Callable[[], None] | None = None
    ) -> None:
        """Have a worker's method call `notice` with its arguments first, and `then` afterwards."""
        original = getattr(worker, name)

        @functools.wraps(original)
        def method(self: Any, *args: Any, **kwargs: Any) -> Any:
            notice(*args, **kwargs)
            result = original(self, *args, **kwargs)
            if then:
                then()
            return result

        replace(name, method)

    def step(scheduler_output: Any, *_: Any, **__: Any) -> None:
        metadata = getattr(scheduler_output, "kv_connector_metadata", None)
        # A MultiConnector wraps its children's metadata in a tuple.
        children = getattr(metadata, "metadata", None)
        if not isinstance(children, tuple):
            children = (metadata,)
        for each in children:
            listener.before_step(each)

    shake_hands = worker.get_kv_connector_handshake_metadata

    def handshake(self: Any) -> Any:
        listener.before_handshake(self)
        return shake_hands(self)

    replace("get_kv_connector_handshake_metadata", handshake)
    if not release.CALLS_CONNECTOR_BEFORE_WRITING:
        precede("execute_model", step)
    for name in filter(functools.partial(hasattr, worker), _WEIGHT_UPDATES):
        then = listener.after_weights_update if name in _WHOLE_UPDATES else None
        precede(name, lambda *_, **__: listener.before_weights_move(are_rewritten=True), then)
    # Any level but the first discards the weights.
    precede("sleep", lambda level=1, *_, **__: listener.before_weights_move(level != 1))
    replace("kvtier_wait_until_stored", lambda _, seconds: listener.wait_until_stored(seconds))

    def purge(_: Any, purge_id: str, tenant: int, at: int, seconds: float) -> list[list[Any]]:
        """Only plain values can go through vLLM's calls."""
        return [list(each) for each in listener.purge(Purge(purge_id, tenant, at), seconds)]

    replace("kvtier_purge", purge)
    if config.lora_config:
        from vllm.lora.worker_manager import WorkerLoRAManager

        load = WorkerLoRAManager._load_adapter

        def load_adapter(manager: Any, request: Any) -> Any:
            adapter = load(manager, request)
            from_files = not hasattr(request, "_lora_tensors")
            path, fused = adapter_of(request)
            raw_path = path.encode(errors="surrogatepass")
            listener.adapter_loaded(Loaded(request.lora_int_id, raw_path, fused, from_files))
            return adapter

        replace("_load_adapter", load_adapter, WorkerLoRAManager)
    return undo.close


def outer_flag(config: VllmConfig) -> dict[str, Any] | None:
    """The engine's `--kv-transfer-config`, if the connector is inside another."""
    engine = get_current_vllm_config_or_none()
    outer = engine and engine.kv_transfer_config
    own = config.kv_transfer_config
    return vars(outer) if outer and own and outer.kv_connector != own.kv_connector else None


def cluster_host(config: VllmConfig) -> str | None:
    """vLLM's own address for this worker, if the scheduler can be on another machine."""
    parallel = config.parallel_config
    spans = parallel.nnodes_within_dp > 1 or parallel.distributed_executor_backend == "ray"
    return get_ip() if spans else None
