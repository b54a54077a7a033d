"""Asks vLLM to keep window and recurrent state at places that only kvtier knows to be useful.

A *place* is a position in a prompt, in tokens. A prompt's *junction* is the place up to which it is
shared with earlier prompts.
"""

from collections.abc import Mapping
from typing import NamedTuple

from vllm.config import VllmConfig
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.request import Request

from ...tiering._ledger import Shape


class _Wanted(NamedTuple):
    """Where a request's prefill is still to keep state, in tokens."""

    request: Request
    places: list[int]  # In falling order, so the next place is the last.
    junction: int  # Where the prompt leaves earlier ones. The boundary returns there at the end.


class Checkpoints:
    """Sets each request's `shared_prefix_boundary`. The scheduler's thread owns it.

    vLLM ends a step of the prefill at that place, and keeps the state there. By itself it finds
    such a place only on the device, where the prompt leaves an earlier one.

    The bucket and peers serve whole blocks only. With a fine match unit, some models keep their
    one state inside a block, so an engine that shares also asks for one at the last whole block.
    """

    def __init__(
        self, config: VllmConfig, blocks: KVCacheManager, shape: Shape, shares: bool
    ) -> None:
        self._shape = shape
        # `shares` says that a tier offers this engine's blocks to other machines.
        self._wants_whole_block = shares and bool(shape.match_unit)
        # vLLM rounds a junction down to this many tokens.
        self._grid = 1 if blocks.mamba_shared_prefix_checkpoint else config.cache_config.block_size
        self._wanted: dict[str, _Wanted] = {}

    def plan(self, request: Request, junction: int, cached: int) -> None:
        """Choose a request's places after a lookup. Its prefill starts after `cached` tokens."""
        junction = max(request.shared_prefix_boundary, junction)
        request.shared_prefix_boundary = junction
        self.forget(request)
        if not self._wants_whole_block:
            return
        reusable = request.num_prompt_tokens - max(self._shape.lookahead, 1)
        whole = self._shape.whole_blocks(reusable)
        if whole <= cached:
            return
        places = {whole, junction - junction % self._grid}
        ahead = sorted((place for place in places if place > cached), reverse=True)
        self._wanted[request.request_id] = _Wanted(request, ahead, junction)
        request.shared_prefix_boundary = ahead[-1]

    def step_scheduled(self, scheduled: Mapping[str, int]) -> None:
        """Move each scheduled request on to its next place, since vLLM takes one at a time."""
        if not self._wanted:
            return
        for name, tokens in scheduled.items():
            if name not in self._wanted:
                continue
            request, places, junction = self._wanted[name]
            while places and places[-1] <= request.num_computed_tokens + tokens:
                places.pop()
            if places:
                request.shared_prefix_boundary = places[-1]
            else:
                request.shared_prefix_boundary = junction
                del self._wanted[name]

    def forget(self, request: Request) -> None:
        self._wanted.pop(request.request_id, None)
