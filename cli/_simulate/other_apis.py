"""Turns requests of the Messages and Responses APIs into chat requests, by vLLM's own code."""

import contextlib
import functools
import os
import sys
from types import ModuleType

from pydantic import ValidationError

from ...kv_connector._version import require_vllm
from ...tiering._config import SetupError
from .._dry_run.ask import QUIET
from .log_record import Api
from .records import Fields
from .tokenizer import TokenizerError


def as_chat(api: Api, body: Fields) -> Fields:
    """The fields of the chat request that vLLM would make of this request. Raises `ValueError`."""
    if "previous_response_id" in body:
        raise ValueError("its history is on the server, under its previous_response_id")
    vllm = _conversions(api)
    convert = vllm.from_messages if api is Api.MESSAGES else vllm.from_responses
    try:
        chat: Fields = convert(body)
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"]))
        raise ValueError(f"the request is not valid: {first['msg']}, at `{place}`") from None
    except Exception as error:  # vLLM's own errors share no base class.
        raise ValueError(f"vLLM refuses the request: {error!s:.200}") from None
    return chat


@functools.cache
def _conversions(api: Api) -> ModuleType:
    """Import `_vllm` at its first use, since vLLM is slow to import and most logs do not need it.

    `api` is only for the error message.
    """
    try:
        require_vllm()
    except SetupError as error:
        problem = str(error).removeprefix("kvtier: ")
        raise TokenizerError(f"the log has {api.value}, which needs vLLM: {problem}") from None
    for name, value in (QUIET | {"VLLM_LOGGING_LEVEL": "CRITICAL"}).items():
        os.environ.setdefault(name, value)
    with contextlib.redirect_stdout(sys.stderr):  # The standard output is for the result.
        from . import _vllm
    return _vllm
