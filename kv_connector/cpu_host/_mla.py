"""The attention backend for MLA, where a token's cache entry is one latent shared by all heads."""

from dataclasses import dataclass
from typing import Any

import torch
from vllm.v1.attention.backend import AttentionLayer, CommonAttentionMetadata, MLAAttentionImpl

from . import _paged
from ._attention import Batch, BatchBuilder, TorchAttentionBackend


@dataclass
class LatentBatch(Batch):
    """Calls every token a decode, so that vLLM's layer always attends in the latent space."""

    num_actual_tokens: int
    num_decode_tokens: int
    num_decodes: int
    num_prefills: int = 0
    decode: bool = True


class LatentBatchBuilder(BatchBuilder):
    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> LatentBatch:
        sequences = super().build(common_prefix_len, common_attn_metadata).sequences
        tokens = common_attn_metadata.num_actual_tokens
        return LatentBatch(sequences, tokens, tokens, len(sequences))


class LatentAttention(MLAAttentionImpl[LatentBatch]):
    """The key is the latent followed by its rotary part, and the value is the latent alone."""

    def __init__(self, *, num_heads: int, head_size: int, scale: float, **layer: Any) -> None:
        self.num_heads = num_heads
        self.head_size = head_size
        self.scale = scale
        self.window: int | None = layer["sliding_window"]

    def do_kv_cache_update(
        self,
        kv_c_normed: torch.Tensor,
        k_pe: torch.Tensor,
        kv_cache: torch.Tensor,
        slot_mapping: torch.Tensor,
        kv_cache_dtype: str,
        k_scale: torch.Tensor,
        skip_scale: bool = False,
    ) -> None:
        states = torch.cat([kv_c_normed[:, None], k_pe], dim=-1)
        _paged.write(kv_cache[:, None], slot_mapping, states)

    def forward_mqa(
        self,
        q: torch.Tensor | tuple[torch.Tensor, torch.Tensor],
        kv_c_and_k_pe_cache: torch.Tensor,
        attn_metadata: LatentBatch,
        layer: AttentionLayer,
    ) -> tuple[torch.Tensor, None]:
        latent, rotary = q
        query = torch.cat([latent, rotary], dim=-1)
        output = latent.new_zeros(latent.shape)
        for sequence in attn_metadata.sequences:
            _paged.attend(
                query,
                kv_c_and_k_pe_cache[:, None],
                sequence,
                output,
                value_columns=slice(latent.shape[-1]),
                scale=self.scale,
                window=self.window,
            )
        return output, None


class LatentAttentionBackend(TorchAttentionBackend):
    @staticmethod
    def get_impl_cls() -> type[LatentAttention]:
        return LatentAttention

    @staticmethod
    def get_builder_cls() -> type[LatentBatchBuilder]:
        return LatentBatchBuilder

    @classmethod
    def is_mla(cls) -> bool:
        return True
