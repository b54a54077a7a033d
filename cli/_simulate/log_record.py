"""One record of a gateway's log: where its request is, and which of vLLM's APIs that is for."""

import json
import re
import reprlib
from contextlib import suppress
from enum import Enum
from typing import Any

from .records import Fields, fields_of, finish_reason_of, token_count
from .skipped import NotARequestError

# A batch has the request under `body`, nginx under `request_body`, and Langfuse under `input`.
_WRAPPERS = ("body", "request", "request_body", "input")
_MOST_LAYERS = 4
_TIME_FIELDS = (
    "timestamp",
    "@timestamp",
    "starttime",
    "start_time",
    "created",
    "created_at",
    "time",
    "time_iso8601",
    "ts",
)
_PATH_FIELDS = ("url", "path", "uri", "endpoint", "request")
_API_PATH = re.compile(r"/(?:v\d+/[\w/]+|(?:de)?tokenize|pooling|classify|score|rerank)")
_GENERATION_PATH = re.compile(r"/(completions|messages|responses)/?$")
_RESPONSES_FIELDS = {"instructions", "max_output_tokens", "previous_response_id", "tools", "stream"}
_MESSAGES_BLOCKS = ("tool_use", "tool_result", "redacted_thinking")


class Api(Enum):
    CHAT = "a chat request"
    COMPLETION = "a completion request"
    MESSAGES = "a request to the Messages API"
    RESPONSES = "a request to the Responses API"
    TEXT = "a prompt under `input`, beside its `output`"


class LogRecord:
    """One record of a log, whose request may lie inside wrappers.

    Its *layers* are the record itself and each object that is nested in it under one of
    `_WRAPPERS`. The last layer, `body`, is the request.
    """

    def __init__(self, fields: Fields) -> None:
        self._layers = [fields]
        while len(self._layers) < _MOST_LAYERS and (inner := _inner_layer(self._layers[-1])):
            self._layers.append(inner)
        self.body = self._layers[-1]

    @property
    def has_prompt(self) -> bool:
        return not self.body.keys().isdisjoint(("messages", "prompt", "input"))

    def api(self) -> Api:
        """Which API the request is for. Raises `NotARequestError` unless it generates text."""
        body = self.body
        path = self._path()
        named = _GENERATION_PATH.search(path)
        if path and not named:
            raise NotARequestError(f"it is for {reprlib.repr(path)}")
        called = named[1] if named else None
        if "messages" in body:
            return Api.MESSAGES if called == "messages" or _is_for_messages(body) else Api.CHAT
        if "prompt" in body:
            return Api.COMPLETION
        if "input" not in body:
            raise NotARequestError(f"it has no prompt, but {reprlib.repr(list(body))}")
        has_items = any(isinstance(item, dict) for item in _items(body["input"]))
        if called == "responses" or has_items or body.keys() & _RESPONSES_FIELDS:
            return Api.RESPONSES
        if isinstance(body["input"], str) and isinstance(body.get("output"), str):
            return Api.TEXT
        raise NotARequestError("its `input` may be for embeddings, and it has no url to tell by")

    def find(self, name: str) -> Any:
        """A field of the request, its `extra_body`, or a wrapper. None if none of them has it."""
        for layer in reversed(self._layers):
            extra = layer.get("extra_body")
            for place in (layer, fields_of(extra) if isinstance(extra, dict) else {}):
                if name in place:
                    return place[name]
        return None

    def timestamp(self) -> object:
        """The first time in the record, its request or its response. None if it has none."""
        for place in (*self._layers, self._response()):
            for name in _TIME_FIELDS:
                if name in place:
                    return place[name]
        return None

    def finish_reason(self) -> str | None:
        """The record's own, or else that of its response."""
        response = self._response()
        choices = [fields_of(each) for each in _items(response.get("choices"))[:1]]
        for place in (self._layers[0], *choices, {"finish_reason": response.get("stop_reason")}):
            if reason := finish_reason_of(place):
                return reason
        return None

    def output_tokens(self) -> int | None:
        usage = self._layers[0].get("usage") or self._response().get("usage")
        counts = fields_of(usage) if isinstance(usage, dict) else {}
        for name in ("completion_tokens", "output_tokens"):
            if name in counts:
                return token_count(counts, name)
        return None

    def _path(self) -> str:
        """The path of the API that the record names, or nothing."""
        for layer in self._layers:
            for name in _PATH_FIELDS:
                text = layer.get(name)
                is_a_place = isinstance(text, str) and not text.lstrip().startswith("{")
                if is_a_place and (found := _API_PATH.search(str(text))):
                    return found[0]
        return ""

    def _response(self) -> Fields:
        """The fields of the response, which the batch format puts under `body`."""
        response = self._layers[0].get("response")
        if not isinstance(response, dict):
            return {}
        body = response.get("body")
        return fields_of(body if isinstance(body, dict) else response)


def _inner_layer(fields: Fields) -> Fields | None:
    if "messages" in fields or "prompt" in fields:
        return None
    for name in _WRAPPERS:
        inner = fields.get(name)
        if isinstance(inner, str) and name != "input":  # Text under `input` is a prompt.
            with suppress(ValueError, RecursionError):
                inner = json.loads(inner)
        if isinstance(inner, dict):
            return fields_of(inner)
    return None


def _is_for_messages(body: Fields) -> bool:
    """Whether a request has anything that the chat API lacks. If not, both APIs read it alike."""
    tools = (tool for tool in _items(body.get("tools")) if isinstance(tool, dict))
    if "system" in body or any("input_schema" in tool for tool in tools):
        return True
    messages = (each for each in _items(body["messages"]) if isinstance(each, dict))
    blocks = (block for message in messages for block in _items(message.get("content")))
    return any(
        isinstance(block, dict) and (block.get("type") in _MESSAGES_BLOCKS or "source" in block)
        for block in blocks
    )


def _items(value: object) -> list[Any]:
    return value if isinstance(value, list) else []
