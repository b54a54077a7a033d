"""Whether an error in a dry run is one that an engine would have too, and what to say of it."""

import re
import traceback
from collections.abc import Iterator

from pydantic import ValidationError

from ....tiering._config import SetupError
from ..messages import STAND_IN, Doubt, Refusal

_FETCHERS = (
    "huggingface_hub",
    "transformers",
    "vllm.model_executor.model_loader",
    "vllm.transformers_utils",
)
_OF_HARDWARE = re.compile(
    r"\b(GPUs?|CUDA|ROCm|XPU|TPU|SM\d+|Blackwell|capability|devices?|platforms?|kernels?"
    r"|installed|inspected)\b",
    re.IGNORECASE,
)
# vLLM objects with these. Any other is a missing file or package, or a fault.
_OBJECTIONS = (ValueError, TypeError, AssertionError, NotImplementedError, KeyError, RuntimeError)
_MOST_CHARACTERS = 500


def blame(error: BaseException, stood_in: bool) -> Refusal | Doubt:
    """For an error from vLLM's parser or config."""
    error = _unwrapped(error)
    if isinstance(error, SetupError):
        return Refusal(str(error))
    if any(module.startswith(_FETCHERS) for module in _modules(error)):
        return Doubt(f"vLLM could not get or read the model's config: {describe(error)}")
    if not isinstance(error, _OBJECTIONS):
        return Doubt(f"vLLM could not read the command here: {describe(error)}")
    if stood_in and _OF_HARDWARE.search(describe(error)):
        return Doubt(f"this may depend on the GPU, and for an {STAND_IN}: {describe(error)}")
    return Refusal(f"vLLM refuses it: {describe(error)}")


def describe(error: BaseException) -> str:
    error = _unwrapped(error)
    if isinstance(error, ValidationError):
        text = "; ".join(f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors())
    else:
        text = " ".join(str(error).split()) or type(error).__name__
    return text if len(text) <= _MOST_CHARACTERS else f"{text[:_MOST_CHARACTERS]}..."


def _unwrapped(error: BaseException) -> BaseException:
    """pydantic wraps what a config raises, and adds all of its arguments to the message."""
    while isinstance(error, ValidationError):
        inner = error.errors()[0].get("ctx", {}).get("error")
        if not isinstance(inner, BaseException):
            break
        error = inner
    return error


def _modules(error: BaseException | None) -> Iterator[str]:
    """Those that it and its causes passed through."""
    while error:
        for frame, _ in traceback.walk_tb(error.__traceback__):
            yield frame.f_globals.get("__name__", "")
        error = error.__cause__
