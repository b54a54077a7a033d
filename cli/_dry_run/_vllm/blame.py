"""Whether an engine would meet the same error as a dry run did, and what to say of it."""

import re
import traceback

from pydantic import ValidationError
from vllm.exceptions import VLLMValidationError

from ....tiering._config import SetupError
from ..messages import STAND_IN, Doubt, Refusal

# An error that passes through these modules may be one of the network or of credentials.
_FETCHERS = (
    "huggingface_hub",
    "transformers",
    "vllm.model_executor.model_loader",
    "vllm.transformers_utils",
)
_PARSERS = ("vllm.utils.argparse_utils",)
_CACHE_PLANNERS = ("vllm.v1.core",)
# A word within the name of a flag, such as --gpu-memory-utilization, does not count.
_HARDWARE_WORD = re.compile(
    r"(?<![\w-])(GPUs?|CUDA|ROCm|XPU|TPU|SM\d+|Blackwell|capability|devices?|platforms?|kernels?"
    r"|installed|inspected|MagicMock)\b",
    re.IGNORECASE,
)
# vLLM objects to a command with these. Any other error is a missing file or package, or a fault.
_OBJECTIONS = (
    ValueError,
    TypeError,
    AssertionError,
    NotImplementedError,
    KeyError,
    RuntimeError,
    VLLMValidationError,
)
_MOST_CHARACTERS = 500


def blame_command(error: BaseException, stood_in: bool) -> Refusal | Doubt:
    """Judge an error that was raised while vLLM parsed the command or built its config."""
    error = _unwrapped(error)
    if isinstance(error, SetupError):
        return Refusal(str(error))
    description = _describe(error)
    if _passed_through(error, _PARSERS):
        # The parser needs neither a model nor a device, so no stand-in can have caused this.
        return Refusal(f"vLLM refuses it: {description}")
    if _passed_through(error, _FETCHERS):
        return Doubt(f"vLLM could not get or read the model's config: {description}")
    if not isinstance(error, _OBJECTIONS):
        return Doubt(f"vLLM could not read the command here: {description}")
    if stood_in and _HARDWARE_WORD.search(description):
        return Doubt(f"this may depend on the GPU, and for an {STAND_IN}: {description}")
    return Refusal(f"vLLM refuses it: {description}")


def blame_model(error: BaseException) -> Refusal | Doubt:
    """Judge an error that was raised while vLLM built the hollow model or planned its cache."""
    if isinstance(error, SetupError):
        return Refusal(str(error))
    if isinstance(error, ValueError) and _passed_through(error, _CACHE_PLANNERS):
        # The planner had all the memory that the command allows it.
        return Refusal(f"vLLM refuses it: {_describe(error)}")
    # A model may need real tensors, or a real device, to be built.
    return Doubt(f"vLLM could not build it without weights: {_describe(error)}")


def _describe(error: BaseException) -> str:
    """Put an error into one line of bounded length."""
    error = _unwrapped(error)
    if isinstance(error, ValidationError):
        problems = []
        for problem in error.errors():
            field = ".".join(map(str, problem["loc"]))
            problems.append(f"{field}: {problem['msg']}")
        text = "; ".join(problems)
    else:
        text = " ".join(str(error).split()) or type(error).__name__
    if len(text) > _MOST_CHARACTERS:
        return f"{text[:_MOST_CHARACTERS]}..."
    return text


def _unwrapped(error: BaseException) -> BaseException:
    """Return what a config raised. pydantic wraps it, and adds every argument to the message."""
    while isinstance(error, ValidationError):
        inner = error.errors()[0].get("ctx", {}).get("error")
        if not isinstance(inner, BaseException):
            break
        error = inner
    return error


def _passed_through(error: BaseException | None, packages: tuple[str, ...]) -> bool:
    """Whether the traceback of `error`, or of one of its causes, has a frame in these packages."""
    while error is not None:
        for frame, _ in traceback.walk_tb(error.__traceback__):
            if frame.f_globals.get("__name__", "").startswith(packages):
                return True
        error = error.__cause__
    return False
