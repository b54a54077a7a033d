"""The fields of the configs for what comes after the model's layers, or lies around the engine."""

import json
from collections.abc import Mapping

from .entries import Entries, NoEffect, Recorded


def _makes_up_kv(options: object) -> bool:
    return '"DecodeBenchConnector"' in json.dumps(options)


FIELDS: Mapping[str, Entries] = {
    "KVTransferConfig": [
        Recorded(
            "kv_connector_extra_config",
            "It can add vLLM's benchmark connector, which fills blocks with dummy KV.",
            usual=(False,),
            reduce=_makes_up_kv,
        ),
        NoEffect(
            "They carry KV between engines.",
            "kv_connector engine_id kv_buffer_device kv_role kv_port kv_connector_module_path"
            " enable_permute_local_kv kv_load_failure_policy enable_kv_checksum",
        ),
    ],
    "ECTransferConfig": [
        NoEffect(
            "They carry an encoder's output between engines.",
            "ec_connector engine_id ec_buffer_device ec_buffer_size ec_role ec_ip ec_port"
            " ec_connector_extra_config ec_connector_module_path mm_encoder_output_widths",
        )
    ],
    "EncoderCacheManagerConfig": [
        NoEffect(
            "They decide how long an encoder's output is kept.",
            "encoder_cache_manager_cls manager_config",
        )
    ],
    "PoolerConfig": [
        NoEffect(
            "They act on the last layer's output, or split a prompt into several.",
            "task pooling_type seq_pooling_type tok_pooling_type use_activation"
            " enable_flash_late_interaction dimensions enable_chunked_processing max_embed_len"
            " logit_mean logit_sigma step_tag_id returned_token_ids",
        )
    ],
    "AuxOutputConfig": [
        NoEffect(
            "They return the experts that each token was routed to.",
            "enable_return_routed_experts compact_layers max_bytes object_key_prefix object_store"
            " object_store_extra_config",
        )
    ],
    "StructuredOutputsConfig": [
        NoEffect(
            "They act on the logits.",
            "backend disable_any_whitespace disable_additional_properties reasoning_parser"
            " reasoning_parser_plugin enable_in_reasoning",
        )
    ],
    "ReasoningConfig": [
        NoEffect(
            "They parse or force tokens.",
            "reasoning_parser reasoning_start_str reasoning_end_str _reasoning_start_token_ids"
            " _reasoning_end_token_ids _natural_reasoning_end_token_ids _enabled",
        )
    ],
    "WatermarkConfig": [
        NoEffect(
            "They act on sampling.",
            "key key_file algorithm alpha context_width deduplicate_contexts"
            " deduplicate_contexts_max_history prf allow_target_only_watermarking enforce",
        )
    ],
    "KVEventsConfig": [
        NoEffect(
            "They publish events.",
            "enable_kv_cache_events publisher endpoint replay_endpoint buffer_steps hwm"
            " max_queue_size topic _frontend_endpoint",
        )
    ],
    "ECEventsConfig": [
        NoEffect(
            "They publish events.",
            "publisher endpoint replay_endpoint buffer_steps hwm max_queue_size topic"
            " enable_ec_cache_events",
        )
    ],
    "ObservabilityConfig": [
        NoEffect(
            "They report metrics and traces.",
            "show_hidden_metrics_for_version otlp_traces_endpoint collect_detailed_traces"
            " per_request_spec_decode_metrics kv_cache_metrics kv_cache_metrics_sample"
            " custom_histogram_buckets cudagraph_metrics enable_layerwise_nvtx_tracing"
            " enable_mfu_metrics enable_mm_processor_stats enable_logging_iteration_details"
            " jit_monitor_mode jit_monitor_verbose",
        )
    ],
    "LoggingConfig": [
        NoEffect(
            "They shape the log.", "log_level formatter configure_logging pylogging_config_file"
        )
    ],
    "ProfilerConfig": [
        NoEffect(
            "They record profiles.",
            "profiler torch_profiler_dir torch_profiler_activities proton_profiler_dir"
            " proton_context proton_data proton_backend proton_mode proton_hook"
            " proton_output_format proton_graph_attribution torch_profiler_with_stack"
            " torch_profiler_with_flops torch_profiler_use_gzip"
            " torch_profiler_dump_cuda_time_total torch_profiler_record_shapes"
            " torch_profiler_with_memory capture_torch_profiler detailed_trace_annotation"
            " ignore_frontend delay_iterations max_iterations warmup_iterations active_iterations"
            " wait_iterations",
        )
    ],
    "WatchdogConfig": [
        NoEffect("They dump the stacks of a stuck process.", "timeout check_interval dump_dir")
    ],
}
