"""Records that are OpenAI chat or completion requests, by themselves or inside a wrapper."""

import json
import reprlib
from collections.abc import Iterator
from contextlib import suppress
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct
from xxhash import xxh3_64_intdigest

from .chat import Chat
from .records import Fields, duration_of, fields_of, finish_reason_of, token_count
from .tokenizer import Tokenizer
from .trace import Request, chain

DEFAULT_BLOCK_SIZE = 16

_TIME_FIELDS = ("timestamp", "created", "created_at", "time", "ts")
_TokenIds = list[Annotated[int, Meta(ge=0)]]


class _Scope(Struct):
    """What keeps equal prompts from sharing blocks."""

    model: str | None = None
    cache_salt: str | None = None


class _Completion(Struct):
    prompt: str | list[Any]
    add_special_tokens: bool = True


def find_request(fields: Fields) -> Fields | None:
    """The chat or completion request in a record, or None if it has none.

    The batch format has the request under `body`, and gateways' logs often under `request`.
    """
    if "messages" in fields or "prompt" in fields:
        return fields
    inner = fields.get("body") or fields.get("request")
    if isinstance(inner, str):
        with suppress(ValueError, RecursionError):
            inner = json.loads(inner)
    return find_request(fields_of(inner)) if isinstance(inner, dict) else None


class OpenAIFormat:
    """Reads records that have text or token ids, and tokenizes them as vLLM's server would."""

    usual_unit = "s"

    def __init__(self, tokenizer: str | None, block_size: int | None) -> None:
        self.block_size = block_size or DEFAULT_BLOCK_SIZE
        self.tokenizer: str | None = None  # The name of the one that has been used, if any.
        self.models: list[str] = []  # The models that the records have named so far.
        self.media = 0  # How many content parts were not text.
        self._wanted = tokenizer
        self._loaded: Tokenizer | None = None

    def timestamp(self, fields: Fields) -> object:
        """The first time in the record itself, its request or its response. None if it has none."""
        request = find_request(fields) or {}
        for place in (fields, request, _response(fields)):
            for name in _TIME_FIELDS:
                if name in place:
                    return place[name]
        return None

    def requests(self, fields: Fields, time: float) -> list[Request]:
        """One request for each prompt in the record. Raises `ValueError`."""
        body = find_request(fields)
        if body is None:
            found = reprlib.repr(list(fields))
            raise ValueError(f"it is not a chat or completion request; the record has {found}")
        try:
            seed = self._seed(msgspec.convert(body, _Scope))
            prompts = list(self._prompts(body))
        except msgspec.ValidationError as error:
            raise ValueError(f"the request is not valid: {error}") from None
        output = _output_tokens(fields) // max(len(prompts), 1)
        ending = duration_of(fields), _finish_reason(fields)
        requests = []
        for tokens in prompts:
            hashes = chain(_full_blocks(tokens, self.block_size), seed)
            requests.append(Request(time, len(tokens), output, hashes, *ending))
        return requests

    def _seed(self, scope: _Scope) -> int:
        """The start of a request's chain of hashes, which differs by model and by salt."""
        if scope.model and scope.model not in self.models:
            self.models.append(scope.model)
        model = self.models.index(scope.model) if scope.model else 0
        return xxh3_64_intdigest(ascii(scope.cache_salt or None).encode(), model)

    def _prompts(self, body: Fields) -> Iterator[list[int]]:
        """The tokens of each prompt in a request."""
        if "messages" in body:
            chat = msgspec.convert(body, Chat, strict=False)
            self.media += chat.media()
            yield self._tokenizer().chat(chat)
            return
        completion = msgspec.convert(body, _Completion, strict=False)
        given = completion.prompt
        prompts: list[Any] = [given]
        # A list is several prompts, unless it is the token ids of one.
        if isinstance(given, list) and all(isinstance(item, str | list) for item in given):
            prompts = given
        for prompt in prompts:
            if isinstance(prompt, str):
                yield self._tokenizer().text(prompt, completion.add_special_tokens)
            else:
                try:
                    yield msgspec.convert(prompt, _TokenIds, strict=False)
                except msgspec.ValidationError:
                    forms = "text, token ids, or a list of either"
                    raise ValueError(f"prompt must be {forms}, not {reprlib.repr(given)}") from None

    def _tokenizer(self) -> Tokenizer:
        """The tokenizer, which is loaded at its first use, since a log of token ids needs none."""
        if self._loaded is None:
            if self._wanted:
                self.tokenizer = self._wanted
            elif self.models:
                self.tokenizer = self.models[0]
            else:
                raise ValueError("the request names no model; give --model or --tokenizer")
            self._loaded = Tokenizer(self.tokenizer)
        return self._loaded


def _full_blocks(tokens: list[int], size: int) -> Iterator[tuple[int, ...]]:
    """A prompt's tokens in blocks. A last block that is not full is left out."""
    for start in range(0, len(tokens) - size + 1, size):
        yield tuple(tokens[start : start + size])


def _response(fields: Fields) -> Fields:
    """The fields of the response in a record, which the batch format puts under `body`."""
    response = fields.get("response")
    if not isinstance(response, dict):
        return {}
    body = response.get("body")
    return fields_of(body if isinstance(body, dict) else response)


def _finish_reason(fields: Fields) -> str | None:
    """The record's own, or else that of its response's first choice."""
    choices = _response(fields).get("choices")
    if "finish_reason" not in fields and isinstance(choices, list) and choices:
        return finish_reason_of(fields_of(choices[0]))
    return finish_reason_of(fields)


def _output_tokens(fields: Fields) -> int:
    """The tokens that were generated for a record, or 0 if it does not say."""
    usage = fields.get("usage") or _response(fields).get("usage")
    if not isinstance(usage, dict):
        return 0
    counts = fields_of(usage)
    if "completion_tokens" not in counts:
        return 0
    return token_count(counts, "completion_tokens")
