"""The attention backend for MLA, where a token's cache entry is one latent shared by all heads."""

from dataclasses import dataclass
from typing import Any

import torch
from vllm.config import get_current_vllm_config
from vllm.v1.attention.backend import AttentionLayer, CommonAttentionMetadata, MLAAttentionImpl

from . import _context_parallel, _paged
from ._attention import Batch, BatchBuilder, TorchAttentionBackend


@dataclass
class LatentBatch(Batch):
    """A batch that calls every token a decode, so that vLLM attends in the latent space."""

    num_actual_tokens: int
    num_decode_tokens: int
    num_decodes: int
    seq_lens: torch.Tensor
    query_start_loc: torch.Tensor
    num_prefills: int = 0

    @property
    def decode(self) -> "LatentBatch":
        return self


class LatentBatchBuilder(BatchBuilder):
    """Turns vLLM's description of a step into a `LatentBatch`."""

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> LatentBatch:
        common = common_attn_metadata
        sequences = super().build(common_prefix_len, common).sequences
        return LatentBatch(
            sequences=sequences,
            num_actual_tokens=common.num_actual_tokens,
            num_decode_tokens=common.num_actual_tokens,
            num_decodes=len(sequences),
            seq_lens=common.seq_lens,
            query_start_loc=common.query_start_loc,
        )


class LatentAttention(MLAAttentionImpl[LatentBatch]):
    """MLA in plain torch. A key is the latent and its rotary part, and a value is the latent."""

    can_return_lse_for_decode = True

    def __init__(self, *, num_heads: int, head_size: int, scale: float, **layer: Any) -> None:
        self._parallel = get_current_vllm_config().parallel_config
        self._latent_width: int = layer["kv_lora_rank"]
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
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        if isinstance(q, torch.Tensor):  # vLLM has gathered the heads of all ranks that share KV.
            return self._attend_to_own_part(q, kv_c_and_k_pe_cache[:, None], attn_metadata)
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

    def _attend_to_own_part(
        self, query: torch.Tensor, cache: torch.Tensor, batch: LatentBatch
    ) -> tuple[torch.Tensor, torch.Tensor]:
        interleave = self._parallel.cp_kv_cache_interleave_size
        part = _context_parallel.RankPart(self.dcp_rank, self.dcp_world_size, interleave)
        output = query.new_zeros(*query.shape[:2], self._latent_width)
        sums = torch.full(query.shape[:2], -torch.inf)
        for sequence in batch.sequences:
            rows = slice(sequence.rows.start, sequence.rows.stop)
            output[rows], sums[rows] = _context_parallel.attend(
                query, cache, sequence, part, value_width=self._latent_width, scale=self.scale
            )
        return output, sums


class LatentAttentionBackend(TorchAttentionBackend):
    """Offers `LatentAttention` to vLLM."""

    @staticmethod
    def get_impl_cls() -> type[LatentAttention]:
        return LatentAttention

    @staticmethod
    def get_builder_cls() -> type[LatentBatchBuilder]:
        return LatentBatchBuilder

    @classmethod
    def is_mla(cls) -> bool:
        return True
