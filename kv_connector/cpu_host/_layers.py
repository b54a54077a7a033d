"""Plain torch in place of the native CPU kernels that vLLM's layers reach for."""

import torch
from vllm.model_executor.layers import utils, vocab_parallel_embedding


def replace_native_kernels() -> None:
    for module in (utils, vocab_parallel_embedding):
        vars(module)["dispatch_cpu_unquantized_gemm"] = _use_plain_linear


def _use_plain_linear(layer: torch.nn.Module, remove_weight: bool) -> None:
    vars(layer)["cpu_linear"] = torch.nn.functional.linear
