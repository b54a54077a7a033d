"""Sends Triton kernels through Triton's interpreter, which runs them on CPU tensors."""

import os
import sys
from typing import Any


def interpret_triton() -> None:
    os.environ["TRITON_INTERPRET"] = "1"
    # vLLM drops Triton when it finds no driver, unless the devices are hidden on purpose.
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    if "triton" in sys.modules:
        _interpret_earlier_functions()


def _interpret_earlier_functions() -> None:
    """Cover the helpers, such as `tl.sum`, that were decorated before the switch was read.

    torch and transformers may import Triton before vLLM looks for a platform.
    """
    from triton.runtime.interpreter import InterpretedFunction
    from triton.runtime.jit import JITFunction

    def call(function: Any, *args: Any, **kwargs: Any) -> Any:
        return InterpretedFunction(function.fn)(*args, **kwargs)

    JITFunction.__call__ = call
