"""The fields of the whole config, and of the configs for the model, its weights and its inputs."""

from collections.abc import Mapping

from .entries import AlwaysRecorded, Covered, Entries, Nested, NoEffect, Recorded, Rounding
from .values import digest

# These keys of `additional_config` choose among kernels of the same precision.
_KERNEL_CHOICES = (
    "decode_backend gdn_prefill_backend kda_decode_backend kda_prefill_backend"
    " kda_prefill_conv kda_spec_decode_backend minimax_m3_monokernel"
)


def _other_options(options: object) -> str | None:
    """A digest of the options that are not known choices of kernels, or None if there are none.

    It is a digest because a platform's options can hold secrets, and the facts are stored as text.
    """
    if isinstance(options, dict):
        options = {key: options[key] for key in options.keys() - _KERNEL_CHOICES.split()}
    return digest(options) if options else None


_QUANTIZATION = "They are parts of `quantization_config`, which is recorded whole."

FIELDS: Mapping[str, Entries] = {
    "VllmConfig": [
        Recorded(
            "additional_config",
            "It can hold any option, so only known choices of kernels are left out.",
            usual=(None,),
            reduce=_other_options,
        ),
        Covered("It is the fact `lookahead`.", "num_hash_lookahead_tokens"),
        Covered("vLLM builds it from `quantization` and the model's files.", "quant_config"),
        Rounding(
            "They set defaults for compilation and batching.", "optimization_level performance_mode"
        ),
        NoEffect("They name the instance and time its end.", "instance_id shutdown_timeout"),
        Nested(
            "They are the config's sections.",
            "model_config cache_config parallel_config scheduler_config device_config load_config"
            " offload_config attention_config aux_output_config engram_config mamba_config"
            " kernel_config lora_config speculative_config watermark_config diffusion_config"
            " structured_outputs_config observability_config logging_config compilation_config"
            " profiler_config kv_transfer_config kv_events_config ec_events_config"
            " ec_transfer_config ec_manager_config reasoning_config model_share_config"
            " weight_transfer_config watchdog_config",
        ),
    ],
    "ModelConfig": [
        AlwaysRecorded("dtype", "It is the precision of weights and activations."),
        AlwaysRecorded("quantization", "It can quantize the weights as they load."),
        AlwaysRecorded("quantization_config", "It says which layers are quantized, and how."),
        AlwaysRecorded("model_impl", "It chooses the model's code."),
        AlwaysRecorded("model_class_overrides", "It replaces the model's code."),
        AlwaysRecorded("code_revision", "It chooses the version of the model's remote code."),
        AlwaysRecorded("convert", "It wraps the model for another task.", fact="convert_type"),
        AlwaysRecorded("disable_sliding_window", "It changes which tokens a layer attends to."),
        Covered(
            "They choose the files and code that the digest of the weights is made from.",
            "model model_weights revision trust_remote_code word_embeddings_untied_by_checkpoint",
        ),
        Covered(
            "Their effect is in the model's config, which is recorded whole.",
            "hf_config hf_text_config hf_config_path hf_overrides config_format",
        ),
        Covered("It acts through `convert`, and through the layers' specs.", "runner"),
        Covered(
            "They count where the position encoding depends on the longest length.",
            "max_model_len spec_target_max_model_len",
        ),
        Covered("It counts for dummy weights, and otherwise only affects sampling.", "seed"),
        Rounding("They choose between kernels.", "enforce_eager disable_cascade_attn"),
        NoEffect(
            "They decide which tokens and embeddings come in, and block hashes cover those.",
            "tokenizer tokenizer_mode tokenizer_revision skip_tokenizer_init enable_prompt_embeds"
            " io_processor_plugin renderer_num_workers allowed_local_media_path"
            " allowed_media_domains",
        ),
        NoEffect(
            "They act on the logits.",
            "return_sampling_mask max_logprobs logprobs_mode use_fp64_gumbel enable_trace_replay"
            " generation_config override_generation_config masked_token_ids logits_processors",
        ),
        NoEffect(
            "They manage memory. kvtier sees for itself when weights are replaced.",
            "enable_sleep_mode sleep_preserve_parameter_names sleep_mode_backend"
            " sleep_mode_offload_cudagraph enable_nccl_comm_suspend checkpoint_prepare_on_startup"
            " enable_cumem_allocator",
        ),
        NoEffect(
            "They are names, credentials and checks.",
            "served_model_name hf_token is_submodel_config allow_deprecated_quantization",
        ),
        Nested("They are the model's own sections.", "pooler_config multimodal_config"),
    ],
    "QuantizationConfigArgs": [Covered(_QUANTIZATION, "linear moe ignore targets")],
    "QuantSpec": [Covered(_QUANTIZATION, "weight activation hadamard_size fields_set")],
    "QuantKey": [Covered(_QUANTIZATION, "dtype scale scale2 symmetric")],
    "ScaleDesc": [Covered(_QUANTIZATION, "dtype static group_shape")],
    "ScalarType": [
        Covered(_QUANTIZATION, "exponent mantissa signed bias _finite_values_only nan_repr")
    ],
    "LoadConfig": [
        Covered(
            "They choose the files that the digest of the weights is made from.",
            "load_format download_dir model_loader_extra_config ignore_patterns",
        ),
        NoEffect(
            "They change how the same files are read.",
            "safetensors_load_strategy safetensors_prefetch_num_threads"
            " safetensors_prefetch_block_size device use_tqdm_on_load release_weight_page_cache"
            " pt_load_map_location shuffle_safetensors_files",
        ),
    ],
    "ModelShareConfig": [
        Covered(
            "They serve a loader that is refused with lasting tiers.",
            "peers ranks_per_node export port token_file token fallback",
        )
    ],
    "WeightTransferConfig": [
        NoEffect("kvtier sees each update of the weights, whatever carries it.", "backend")
    ],
    "OffloadConfig": [
        NoEffect("It moves weights without changing them.", "offload_backend"),
        Nested("They are the options of each backend.", "uva prefetch"),
    ],
    "UVAOffloadConfig": [
        NoEffect("They move weights without changing them.", "cpu_offload_gb cpu_offload_params")
    ],
    "PrefetchOffloadConfig": [
        NoEffect(
            "They move weights without changing them.",
            "offload_group_size offload_num_in_group offload_prefetch_step offload_params",
        )
    ],
    "EngramConfig": [
        NoEffect(
            "They place embedding tables without changing them.",
            "cpu_offload disk_offload embedding_across_dp dp_shared_memory use_thp"
            " peer_group_size peer_group_transport peer_group_fetch peer_group_rdma_inflight"
            " peer_group_thp_dir peer_group_store",
        )
    ],
    "LoRAConfig": [
        AlwaysRecorded("lora_dtype", "It is the precision of adapters."),
        AlwaysRecorded("target_modules", "It decides which parts of an adapter are applied."),
        AlwaysRecorded(
            "enable_embedding_modules", "It applies an adapter's embeddings.", since="0.35"
        ),
        AlwaysRecorded("enable_tower_connector_lora", "It applies adapters to media encoders."),
        Recorded(
            "enable_mixed_moe_lora_format",
            "It changes how an adapter's experts are read.",
            usual=(False,),
            fact="enable_mixed_moe_lora_format",
        ),
        Recorded(
            "enable_moe_shared_loras",
            "It shares an adapter's factors between experts.",
            usual=(False,),
            fact="enable_moe_shared_loras",
        ),
        Rounding(
            "They pad, shard or order an adapter's sums.",
            "max_lora_rank max_expert_lora_rank split_k_reduction fully_sharded_loras"
            " specialize_active_lora",
        ),
        NoEffect("It chooses a request's adapter, which block hashes cover.", "default_mm_loras"),
        NoEffect("They are capacities.", "max_loras max_cpu_loras max_lora_cls_labels"),
    ],
    "MultiModalConfig": [
        AlwaysRecorded("mm_processor_kwargs", "It changes how media are preprocessed."),
        AlwaysRecorded("media_io_kwargs", "It changes how media are decoded."),
        AlwaysRecorded("video_pruning_rate", "It drops some of a video's tokens."),
        AlwaysRecorded("video_pruning_method", "It chooses which of a video's tokens go."),
        AlwaysRecorded("mm_encoder_attn_dtype", "It quantizes the encoder's attention."),
        AlwaysRecorded("mm_encoder_attn_backend", "It decides how that attention is quantized."),
        AlwaysRecorded("mm_device_do_normalize", "It normalizes pixels at another precision."),
        AlwaysRecorded("mm_hasher_algorithm", "It names media in block hashes."),
        Covered("The file is part of the digest of the weights.", "mm_encoder_fp8_scale_path"),
        Rounding("It shards the encoder's sums.", "mm_encoder_tp_mode"),
        NoEffect(
            "They decide which inputs are accepted, and block hashes cover those.",
            "language_model_only limit_per_prompt enable_mm_embeds allow_missing_mm_embeddings"
            " interleave_mm_strings mm_encoder_only",
        ),
        NoEffect(
            "They write scales to a file for a later run.",
            "mm_encoder_fp8_scale_save_path mm_encoder_fp8_scale_save_margin"
            " mm_encoder_fp8_scale_save_every_wrap",
        ),
        NoEffect(
            "They cache, carry or make room for processed media.",
            "mm_processor_cache_gb mm_processor_cache_type mm_shm_cache_max_object_size_mb"
            " mm_shm_cache_buffer_name skip_mm_profiling mm_tensor_ipc mm_ipc_gpu_memory_gb",
        ),
    ],
}
