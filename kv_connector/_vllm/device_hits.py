"""Hooks on vLLM's own lookup and allocation, whose results a connector is told only in part."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.kv_cache_utils import KVCacheBlock
from vllm.v1.request import Request


class DeviceHit(NamedTuple):
    """What vLLM's lookup found for a request, in tokens."""

    request_id: str
    tokens: int  # With a fine `--prefix-match-unit`, it can end inside a block.
    limit: int  # The most that the scheduler would have taken.
    blocks: Sequence[Sequence[KVCacheBlock]]  # For each of vLLM's groups.

    @property
    def last_blocks(self) -> list[int]:
        """The block in which the hit ends, for each group that has any."""
        return [blocks[-1].block_id for blocks in self.blocks if blocks]


class DeviceHits:
    """Records vLLM's latest lookup and allocation. The scheduler's thread owns it.

    The scheduler shortens its own hit for some models, such as those that must not end a prompt on
    a chunk of one token, and it does not hold a connector to that limit.
    """

    def __init__(self, manager: KVCacheManager) -> None:
        self._manager = manager
        self._latest = DeviceHit("", 0, 0, ())
        # The request of the latest allocation, and its tokens that a connector is to load.
        self._allocated_for = ""
        self._external = range(0)
        self._hook_lookup()
        self._hook_allocation()

    def unhook(self) -> None:
        vars(self._manager).pop("get_computed_blocks", None)
        vars(self._manager.coordinator).pop("allocate_new_computed_blocks", None)

    def take_external(self, request: Request) -> range:
        """The tokens that vLLM has just made room for any connector to load."""
        tokens = self._external if self._allocated_for == request.request_id else range(0)
        self._external = range(0)
        return tokens

    def of(self, request: Request) -> DeviceHit:
        """vLLM's own hit for a request. vLLM looks that up just before it asks a connector."""
        if self._latest.request_id != request.request_id:
            raise RuntimeError("vLLM asked for a hit without a lookup of its own")
        return self._latest

    def _hook_lookup(self) -> None:
        look_up = self._manager.get_computed_blocks

        def get_computed_blocks(request: Request, max_cache_hit_length: int | None = None) -> Any:
            found = look_up(request, max_cache_hit_length)
            blocks = found[0].blocks
            tokens = found[1]
            limit = request.get_max_cache_hit_length(max_cache_hit_length)
            self._latest = DeviceHit(request.request_id, tokens, limit, blocks)
            return found

        self._manager.get_computed_blocks = get_computed_blocks  # type: ignore[method-assign]

    def _hook_allocation(self) -> None:
        coordinator: Any = self._manager.coordinator
        allocate = coordinator.allocate_new_computed_blocks

        def allocate_new_computed_blocks(**named: Any) -> None:
            start = named["num_local_computed_tokens"]
            self._external = range(start, start + named["num_external_computed_tokens"])
            self._allocated_for = named["request_id"]
            allocate(**named)

        coordinator.allocate_new_computed_blocks = allocate_new_computed_blocks
