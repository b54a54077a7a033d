"""The attention backend: fits `_paged` to vLLM's interface."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any, ClassVar

import torch
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionImpl,
    AttentionImplBase,
    AttentionLayer,
    AttentionMetadata,
    AttentionMetadataBuilder,
    AttentionType,
    CommonAttentionMetadata,
)

from . import _paged


@dataclass
class Batch(AttentionMetadata):
    """The requests that have tokens in one step."""

    sequences: list[_paged.Sequence]


class BatchBuilder(AttentionMetadataBuilder[Batch]):
    """Turns vLLM's description of a step into a `Batch`."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        # The base class's constructor is complete, but is declared abstract.
        super().__init__(*args, **kwargs)

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> Batch:
        common = common_attn_metadata
        bounds = pairwise(common.query_start_loc[: common.num_reqs + 1].tolist())
        lengths = common.seq_lens.tolist()
        sequences = []
        for request, (start, end) in enumerate(bounds):
            if end > start:
                blocks = common.block_table_tensor[request]
                sequences.append(_paged.Sequence(range(start, end), lengths[request], blocks))
        return Batch(sequences)


class TorchAttention(AttentionImpl[Batch]):
    """Attention in plain torch. A token's content in the cache is its key, then its value."""

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int | None = None,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        sinks: torch.Tensor | None = None,
    ) -> None:
        unsupported = {
            "ALiBi": alibi_slopes is not None,
            "soft-capped attention": bool(logits_soft_cap),
            "attention sinks": sinks is not None,
            "decode context parallelism, except for MLA": self.dcp_world_size > 1,
            f"{attn_type} attention": attn_type != AttentionType.DECODER,
        }
        for feature, used in unsupported.items():
            if used:
                raise ValueError(f"kvtier's CPU host cannot run a model with {feature}")
        self.num_heads = num_heads
        self.num_kv_heads = num_kv_heads or num_heads
        self.head_size = head_size
        self.scale = scale
        self.window = sliding_window
        self.kv_cache_dtype = kv_cache_dtype

    def do_kv_cache_update(
        self,
        layer: AttentionLayer,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        slot_mapping: torch.Tensor,
    ) -> None:
        _paged.write(kv_cache, slot_mapping, torch.cat([key, value], dim=-1))

    def forward(
        self,
        layer: AttentionLayer,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        attn_metadata: Batch | None,
        output: torch.Tensor,
        output_scale: torch.Tensor | None = None,
        output_block_scale: torch.Tensor | None = None,
    ) -> torch.Tensor:
        output.zero_()
        if attn_metadata is None:  # A dummy step has no metadata.
            return output
        for sequence in attn_metadata.sequences:
            _paged.attend(
                query,
                kv_cache,
                sequence,
                output,
                value_columns=slice(self.head_size, None),
                scale=self.scale,
                window=self.window,
            )
        return output


class TorchAttentionBackend(AttentionBackend):
    """Offers `TorchAttention` to vLLM."""

    supported_dtypes: ClassVar[list[torch.dtype]] = [torch.float32, torch.bfloat16, torch.float16]
    forward_includes_kv_cache_update = False

    @staticmethod
    def get_name() -> str:
        # vLLM looks the name up in an enum, which keeps this member for plugins.
        return "CUSTOM"

    @staticmethod
    def get_impl_cls() -> type[AttentionImplBase[Any]]:
        return TorchAttention

    @staticmethod
    def get_builder_cls() -> type[BatchBuilder]:
        return BatchBuilder

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True

    @classmethod
    def get_preferred_block_size(cls, default_block_size: int) -> int:
        # Small blocks let prompts that a CPU can afford span many of them.
        return 16
