"""Hooks on where a request's cached tokens come from, of which a connector is told only a part."""

from typing import Any, NamedTuple

from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.request import Request


class DeviceHit(NamedTuple):
    """What vLLM's lookup found for a request, in tokens."""

    request_id: str
    tokens: int  # With a fine `--prefix-match-unit`, it can end inside a block.
    limit: int  # The most that the scheduler would have taken.
    last_blocks: list[int]  # The block in which it ends, for each group.


class DeviceHits:
    """Notes vLLM's latest lookup and allocation. The scheduler's thread owns it.

    The scheduler shortens its own hit for some models, such as those that must not end a prompt on
    a chunk of one token, and it does not hold a connector to that limit.
    """

    def __init__(self, manager: KVCacheManager) -> None:
        self._manager = manager
        self._latest = DeviceHit("", 0, 0, [])
        look_up = manager.get_computed_blocks

        def get_computed_blocks(request: Request, max_cache_hit_length: int | None = None) -> Any:
            found = look_up(request, max_cache_hit_length)
            limit = request.get_max_cache_hit_length(max_cache_hit_length)
            last_blocks = [blocks[-1].block_id for blocks in found[0].blocks if blocks]
            self._latest = DeviceHit(request.request_id, found[1], limit, last_blocks)
            return found

        def allocate_new_computed_blocks(**named: Any) -> None:
            start = named["num_local_computed_tokens"]
            tokens = range(start, start + named["num_external_computed_tokens"])
            self._external = named["request_id"], tokens
            allocate(**named)

        self._external = "", range(0)
        coordinator: Any = manager.coordinator
        allocate = coordinator.allocate_new_computed_blocks
        coordinator.allocate_new_computed_blocks = allocate_new_computed_blocks
        manager.get_computed_blocks = get_computed_blocks  # type: ignore[method-assign]

    def unhook(self) -> None:
        vars(self._manager).pop("get_computed_blocks", None)
        vars(self._manager.coordinator).pop("allocate_new_computed_blocks", None)

    def take_external(self, request: Request) -> range:
        """The tokens that vLLM has just made room for any connector to load."""
        name, tokens = self._external
        self._external = "", range(0)
        return tokens if name == request.request_id else range(0)

    def of(self, request: Request) -> DeviceHit:
        """vLLM asks a connector about a request just after its own lookup."""
        if self._latest.request_id != request.request_id:
            raise RuntimeError("vLLM asked for a hit without a lookup of its own")
        return self._latest
