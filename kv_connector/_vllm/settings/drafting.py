"""The fields for speculative decoding and diffusion. A drafter's KV is stored too."""

from collections.abc import Mapping

from .entries import Covered, Entries, Nested, NoEffect, Recorded, Rounding
from .execution import splits_blocks

FIELDS: Mapping[str, Entries] = {
    "SpeculativeConfig": [
        Recorded(
            "kv_cache_dtype",
            "It is the encoding of the drafter's KV. Specs do not tell E4M3 from E5M2.",
            usual=(None, "auto"),
        ),
        Recorded(
            "attention_backend",
            "The fact `backends` does not say which backend is the drafter's.",
            usual=(None,),
        ),
        Recorded(
            "draft_decode_context_parallel_size",
            "It decides which of a block's tokens each of the drafter's ranks holds.",
            applies=splits_blocks,
        ),
        Recorded(
            "speculator_options",
            "A speculator gives them its own meaning, which can be another way to compute KV.",
            usual=(None, {}),
        ),
        Covered(
            "Their effect is in the fact `drafter`, or in the digest of the weights.",
            "model subfolder method custom_method quantization revision code_revision"
            " max_model_len index_share_for_mtp_iteration",
        ),
        Covered(
            "Their effect is in the specs, or in the fact `lookahead`.",
            "num_speculative_tokens draft_tensor_parallel_size draft_parallel_config"
            " disable_lookahead_block_hashes",
        ),
        Covered(
            "They are the engine's own sections again.",
            "target_model_config target_parallel_config",
        ),
        Covered(
            "It acts only without lookahead hashes, and EAGLE and MTP are then refused.",
            "disable_eagle_block_drop",
        ),
        Rounding(
            "They choose the drafter's kernels, and place its experts.",
            "enforce_eager moe_backend draft_enable_eplb resolved_draft_num_redundant_experts",
        ),
        NoEffect(
            "They propose fewer drafts or none, and the drafter still writes KV for every token.",
            "prefill_context_kv_only prefill_skip_draft_verification"
            " num_speculative_tokens_per_batch_size enable_adaptive_verification",
        ),
        NoEffect("vLLM ignores or refuses them.", "tensor_parallel_size parallel_drafting"),
        Nested("They are the drafter's sections.", "draft_model_config draft_load_config"),
        NoEffect(
            "They decide which tokens are proposed and accepted, and block hashes cover tokens.",
            "draft_lm_head_quantization use_local_argmax_reduction prompt_lookup_max"
            " prompt_lookup_min suffix_decoding_max_tree_depth suffix_decoding_max_cached_requests"
            " suffix_decoding_corpus_tokens suffix_decoding_max_spec_factor"
            " suffix_decoding_min_token_prob rejection_sample_method synthetic_acceptance_rates"
            " synthetic_acceptance_length draft_sample_method draft_temperature_scale"
            " dspark_draft_topk xpress_topc fly_window_size fly_entropy_threshold"
            " fly_entropy_top_k",
        ),
    ],
    "DiffusionConfig": [
        NoEffect(
            "They decide how tokens are sampled. A causal pass then writes the KV that is kept.",
            "canvas_length max_denoising_steps model_options",
        ),
    ],
}
