"""The fields of the configs for the cache, attention and recurrent layers."""

from collections.abc import Mapping

from .entries import AlwaysRecorded, Covered, Entries, NoEffect, Recorded, Rounding

_UNQUANTIZED_MLA_PREFILL = (
    None,
    "CPU",
    "FLASH_ATTN",
    "FLASHINFER",
    "ROCM_AITER_FA",
    "TOKENSPEED_MLA",
    "TRTLLM_RAGGED",
    "ZEN_CPU",
)

FIELDS: Mapping[str, Entries] = {
    "DeviceConfig": [Covered("They are the fact `device`.", "device device_type")],
    "CacheConfig": [
        AlwaysRecorded("cache_dtype", "It is the encoding of KV."),
        AlwaysRecorded("kv_cache_dtype_skip_layers", "It leaves some layers' KV unquantized."),
        AlwaysRecorded("mamba_cache_dtype", "It is the encoding of recurrent state."),
        AlwaysRecorded(
            "mamba_ssm_cache_dtype", "It is the encoding of the SSM part of that state."
        ),
        Recorded(
            "sliding_window_cache_dtype",
            "It is the encoding of KV in sliding-window layers.",
            usual=(None,),
            since="0.36",
            fact="sliding_window_cache_dtype",
        ),
        Covered(
            "Their effect is in the cache groups and their specs.",
            "block_size sliding_window is_attention_free mamba_block_size mamba_cache_mode"
            " mamba_page_size_padded skip_page_size_padded effective_attention_block_size",
        ),
        Covered("It is the fact `layout`.", "kv_cache_layout"),
        Covered(
            "They are the facts `hash` and `hash_block_size`.",
            "prefix_caching_hash_algo prefix_match_unit hash_block_size",
        ),
        Covered("It is the fact `replay`.", "swa_bounded_replay"),
        Covered(
            "ReplaySSM is refused, and so is an engine without prefix caching.",
            "use_replayssm replayssm_buffer_len use_kda_recoverssm enable_prefix_caching",
        ),
        NoEffect(
            "It skips only the last layers, which own no KV, and vLLM refuses it with drafters"
            " that read their output.",
            "kv_sharing_fast_prefill",
        ),
        NoEffect(
            "They decide which states are kept, and where a hit can end.",
            "prefix_cache_retention_interval enable_mamba_shared_prefix_checkpoint"
            " cache_hit_alignment_tokens",
        ),
        NoEffect(
            "They note how other fields were set.",
            "user_specified_block_size _block_size_resolved _extensible_kv_cache_resolved",
        ),
        NoEffect(
            "They size the pool, or vLLM's own offloading.",
            "gpu_memory_utilization num_gpu_blocks_override num_gpu_blocks num_cpu_blocks"
            " kv_cache_size_tokens kv_cache_max_concurrency kv_cache_memory_bytes"
            " enable_extensible_kv_cache kv_offloading_size kv_offloading_backend"
            " simple_cpu_offload_num_blocks",
        ),
    ],
    "AttentionConfig": [
        AlwaysRecorded("disable_flashinfer_q_quantization", "It sets the precision of queries."),
        AlwaysRecorded("use_prefill_query_quantization", "It quantizes queries in prefill."),
        AlwaysRecorded("indexer_kv_dtype", "It is the encoding of a sparse indexer's keys."),
        Recorded(
            "use_non_causal",
            "It lets tokens attend to later ones.",
            usual=(False,),
            fact="use_non_causal",
        ),
        Recorded(
            "backend_per_kind",
            "The fact `backends` does not say which cache group has which backend.",
            usual=({},),
        ),
        Recorded(
            "mla_prefill_backend",
            "One backend quantizes queries, keys and values to FP8, and a custom one may.",
            usual=_UNQUANTIZED_MLA_PREFILL,
        ),
        Covered("It is the fact `backends`.", "backend"),
        Covered("HiSparse is refused.", "hisparse_config"),
        Rounding(
            "They choose how an indexer's scores are computed. vLLM sets them from the GPU.",
            "indexer_sparse_logits indexer_logits_dtype",
        ),
        Rounding(
            "They choose, tile or shard kernels that read the same cache.",
            "minimax_m3_msa_decode_backend flash_attn_version"
            " flash_attn_max_num_splits_for_cuda_graph tokenspeed_mla_min_split_kv"
            " tq_max_kv_splits_for_cuda_graph use_trtllm_attention flashinfer_paged_backend"
            " trtllm_ragged_backend indexer_decode_cp sparse_mla_shard_q sparse_mla_shard_q_mode"
            " sparse_mla_shard_q_min_tokens minimax_m3_indexer_cp sparse_mla_force_mqa"
            " sparse_mla_prefill_workspace_factor flex_attn_block_m flex_attn_block_n"
            " flex_attn_q_block_size flex_attn_kv_block_size indexer_tp_shard_min_rows",
        ),
    ],
    "HiSparseConfig": [
        Covered(
            "HiSparse is refused.", "device_buffer_size eager_host_mirror auto_total_host_mem_gib"
        )
    ],
    "MambaConfig": [
        Rounding(
            "They choose kernels, and how state is rounded to the same type.",
            "backend enable_stochastic_rounding stochastic_rounding_philox_rounds ssu_algorithm"
            " prefill_backend",
        )
    ],
}
