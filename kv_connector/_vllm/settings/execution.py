"""Which of vLLM's settings for parallelism, batching and compilation enter the fingerprint.

`entries.py` explains the classes. Each entry gives its reason, and the names of its settings.
"""

from collections.abc import Mapping

from vllm.config import VllmConfig

from .entries import AlwaysRecorded, Covered, Entries, Nested, NoEffect, Recorded, Rounding


def splits_blocks(config: VllmConfig) -> bool:
    return config.parallel_config.decode_context_parallel_size > 1


FIELDS: Mapping[str, Entries] = {
    "ParallelConfig": [
        AlwaysRecorded("tensor_parallel_size", "It decides which heads each rank holds."),
        AlwaysRecorded("pipeline_parallel_size", "It decides which layers each rank holds."),
        Recorded(
            "decode_context_parallel_size",
            "It decides which of a block's tokens each rank holds.",
            usual=(1,),
            fact="decode_context_parallel_size",
        ),
        Recorded(
            "cp_kv_cache_interleave_size",
            "It is how many tokens in a row go to one rank.",
            applies=splits_blocks,
            fact="cp_kv_cache_interleave_size",
        ),
        Covered(
            "Their effect is in `cp_kv_cache_interleave_size`.",
            "dcp_kv_cache_interleave_size _allow_auto_resolve_cp_interleave_size",
        ),
        Covered("Prefill context parallelism is refused.", "prefill_context_parallel_size"),
        Covered(
            "A disk, bucket or pool is refused if kvtier cannot see what the worker loads.",
            "worker_cls",
        ),
        Rounding(
            "They do the same arithmetic, on other ranks or in another order.",
            "data_parallel_size enable_hc_sp enable_expert_parallel enable_eplb"
            " expert_placement_strategy all2all_backend _all2all_backend_auto_one_sided mori_ep_v2"
            " disable_custom_all_reduce enable_elastic_ep elastic_ep_max_dp_size enable_dbo"
            " ubatch_size dbo_decode_token_threshold dbo_prefill_token_threshold dbo_schedule"
            " dcp_comm_backend dcp_q_replicate",
        ),
        NoEffect(
            "They change how the same weights are loaded, or where logits are sampled.",
            "is_moe_model enable_ep_weight_filter max_parallel_loading_workers"
            " enable_batch_sharded_sampling",
        ),
        Nested(
            "They are the sections for expert balancing and faults.",
            "eplb_config fault_tolerance_config",
        ),
        NoEffect(
            "They start, place, number and connect processes, or add methods to workers.",
            "data_parallel_size_local data_parallel_rank data_parallel_rank_local"
            " data_parallel_master_ip data_parallel_rpc_port"
            " data_parallel_coordinator_startup_timeout_seconds dp_sync_interval"
            " data_parallel_master_port data_parallel_backend data_parallel_external_lb"
            " data_parallel_hybrid_lb all2all_timeout_seconds enable_shm_tensor_arena"
            " disable_nccl_for_dp_synchronization ray_workers_use_nsight ray_runtime_env"
            " placement_group distributed_executor_backend worker_extension_cls master_addr"
            " master_port node_rank nnodes numa_bind _numa_bind_auto numa_bind_nodes"
            " numa_bind_cpus assigned_physical_gpu_ids distributed_timeout_seconds"
            " cpu_distributed_timeout_seconds world_size rank _data_parallel_master_port_list"
            " _coord_store_port data_parallel_index _api_process_count _api_process_rank"
            " enable_fault_tolerance",
        ),
    ],
    "EPLBConfig": [
        Rounding(
            "They move and copy experts, and each token still gets the same ones.",
            "window_size step_interval num_redundant_experts draft_num_redundant_experts"
            " log_balancedness log_balancedness_interval use_async policy communicator"
            " initial_placement rebalance enable_migration_batching",
        )
    ],
    "FaultToleranceConfig": [
        NoEffect(
            "They say what follows a fault.", "engine_recovery_timeout_sec request_failure_policy"
        )
    ],
    "SchedulerConfig": [
        Covered("Its effect is in the cache groups.", "disable_hybrid_kv_cache_manager"),
        NoEffect(
            "They repeat the model's config, size the encoder's cache or pace the output.",
            "runner_type is_multimodal_model encoder_cache_size stream_interval",
        ),
        Rounding(
            "They decide which tokens share a step.",
            "max_num_batched_tokens max_num_scheduled_tokens max_num_seqs max_num_active_seqs"
            " max_num_inflight_kv_loads max_async_kv_loads_per_step long_prefill_token_threshold"
            " long_prefill_token_threshold_adaptive pp_microbatch_min_tokens max_num_queued_reqs"
            " max_num_queued_tokens enable_chunked_prefill max_num_encoder_input_tokens policy"
            " disable_chunked_mm_input scheduler_cls scheduler_reserve_full_isl watermark"
            " prefill_schedule_interval enable_prefill_hold prefill_hold_ttft_weight"
            " prefill_hold_max_wait cache_aware_admission_window cache_aware_admission_threshold"
            " async_scheduling async_scheduling_depth",
        ),
    ],
    "KernelConfig": [
        NoEffect(
            "They only build kernels ahead of time.",
            "enable_rocm_aiter_gemm_warmup enable_cutedsl_warmup enable_jit_warmup",
        ),
        Nested("They are further choices of kernels.", "ir_op_priority amd_kernels"),
        Rounding(
            "They choose among kernels for the same weights, as vLLM does by itself for each GPU.",
            "enable_flashinfer_autotune enable_flashinfer_mm_encoder_autotune"
            " enable_rocm_segmented_attn_autotune deepep_v2_do_expand deepep_v2_do_cpu_sync"
            " monokernel moe_backend step5_attention_backend sparse_indexer_topk_backend"
            " flashinfer_sparse_mla_kernel linear_backend linear_backend_per_quant"
            " rdna_hybrid_w4a16_prefill_dequant b12x_moe_uncompressed_scales",
        ),
    ],
    "IrOpPriorityConfig": [
        Rounding(
            "They choose among kernels for one operation.",
            "rms_norm fused_add_rms_norm gelu_and_mul_sparse rotary_embedding"
            " rotary_embedding_query_only",
        )
    ],
    "AmdKernelsConfig": [
        Rounding(
            "They choose, size and warm up kernels.",
            "enabled serving_transient_gib disabled_routes indexer_max_ctx prefill_warmup",
        )
    ],
    "CompilationConfig": [
        NoEffect(
            "They are the compiler's files, and its notes on the model.",
            "debug_dump_path cache_dir compile_cache_save_format local_cache_dir"
            " enabled_custom_ops disabled_custom_ops traced_files compilation_time"
            " encoder_compilation_time static_forward_context static_all_moe_layers",
        ),
        Nested("They are the compiler's sections.", "pass_config dynamic_shapes_config"),
        Rounding(
            "They compile the same operations, or pad batches to the size of a graph.",
            "mode backend custom_ops ir_enable_torch_wrap splitting_ops compile_mm_encoder"
            " cudagraph_mm_encoder encoder_cudagraph_token_budgets"
            " encoder_cudagraph_max_token_budget encoder_cudagraph_max_vision_items_per_batch"
            " encoder_cudagraph_max_frames_per_batch cudagraph_decoder_replay"
            " decoder_replay_cudagraph_capture_sizes decoder_replay_trim_threshold compile_sizes"
            " compile_ranges_endpoints inductor_compile_config inductor_passes cudagraph_mode"
            " use_breakable_cudagraph cudagraph_num_of_warmups cudagraph_capture_sizes"
            " prefill_cudagraph_capture_token_sizes max_prefill_cudagraph_capture_tokens"
            " decode_cudagraph_capture_request_sizes max_decode_cudagraph_capture_requests"
            " max_decode_cudagraph_capture_tokens cudagraph_copy_inputs cudagraph_specialize_lora"
            " use_inductor_graph_partition max_cudagraph_capture_size fast_moe_cold_start",
        ),
    ],
    "PassConfig": [
        Rounding(
            "They fuse operations that the model has anyway.",
            "fuse_norm_quant fuse_act_quant fuse_attn_quant eliminate_noops fuse_allreduce_rms"
            " enable_qk_norm_rope_fusion fuse_rope_kvcache_cat_mla fuse_act_padding"
            " fuse_mla_dual_rms_norm fuse_rope_kvcache fuse_qk_norm_rope_kvcache"
            " rope_kvcache_fusion_max_token_num fi_allreduce_fusion_max_size_mb",
        )
    ],
    "DynamicShapesConfig": [
        Rounding(
            "They decide what compiled code may assume about sizes.",
            "type evaluate_guards assume_32_bit_indexing",
        )
    ],
}
