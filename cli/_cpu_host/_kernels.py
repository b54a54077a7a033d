"""Puts plain torch in place of the kernels that are missing or cannot be interpreted."""

import importlib

import torch

from ...kv_connector._version import vllm_release
from . import _context_parallel, _recurrent


def _use_plain_linear(layer: torch.nn.Module, remove_weight: bool) -> None:
    vars(layer)["cpu_linear"] = torch.nn.functional.linear


_LAYERS = "vllm.model_executor.layers"
_REPLACEMENTS = [
    (f"{_LAYERS}.utils", "dispatch_cpu_unquantized_gemm", _use_plain_linear),
    (
        f"{_LAYERS}.mamba.ops.cpu.causal_conv1d",
        "causal_conv1d_update_cpu_vec",
        _recurrent.convolve_step,
    ),
    (f"{_LAYERS}.mamba.ops.ssd_combined", "_mamba_chunk_scan_combined_fwd", _recurrent.scan),
    ("vllm._cpu_ops", "selective_state_update_cpu", _recurrent.scan_step),
    ("vllm.v1.attention.ops.dcp", "correct_attn_out", _context_parallel.rescale),
    # The top-k and top-p kernel fails in the interpreter. This picks vLLM's torch version.
    ("vllm.v1.sample.ops.topk_topp_sampler", "HAS_TRITON", False),
]
# vLLM 0.34 fetches this function from `utils` at each call. Later releases bind it on import.
if vllm_release() != "0.34":
    _REPLACEMENTS.append(
        (f"{_LAYERS}.vocab_parallel_embedding", "dispatch_cpu_unquantized_gemm", _use_plain_linear)
    )


def replace_kernels() -> None:
    for module, name, replacement in _REPLACEMENTS:
        setattr(importlib.import_module(module), name, replacement)
