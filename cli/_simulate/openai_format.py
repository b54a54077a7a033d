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
from .records import Fields, fields_of, token_count
from .tokenizer import Tokenizer
from .trace import Request, chain

_TIME_FIELDS = "timestamp", "created", "created_at", "time", "ts"
_TokenIds = list[Annotated[int, Meta(ge=0)]]


class _Scope(Struct):
    """What keeps equal prompts from sharing blocks."""

    model: str | None = None
    cache_salt: str | None = None


class _Completion(Struct):
    prompt: str | list[Any]
    add_special_tokens: bool = True


def find_request(fields: Fields) -> Fields | None:
    """The batch format has it under `body`, and gateways' logs often under `request`."""
    if "messages" in fields or "prompt" in fields:
        return fields
    inner = fields.get("body") or fields.get("request")
    if isinstance(inner, str):
        with suppress(ValueError, RecursionError):
            inner = json.loads(inner)
    return find_request(fields_of(inner)) if isinstance(inner, dict) else None


class OpenAIFormat:
    """`tokenizer` is the name of the one that has been used, if any."""

    usual_unit = "s"

    def __init__(self, tokenizer: str | None, block_size: int | None) -> None:
        self.block_size = block_size or 16
        self.tokenizer: str | None = None
        self.models: list[str] = []
        self.media = 0  # Content parts that are not text.
        self._wanted = tokenizer
        self._loaded: Tokenizer | None = None

    def timestamp(self, fields: Fields) -> object:
        places = fields, find_request(fields) or {}, _response(fields)
        return next((at[name] for at in places for name in _TIME_FIELDS if name in at), None)

    def requests(self, fields: Fields, time: float) -> list[Request]:
        if (body := find_request(fields)) is None:
            found = reprlib.repr(list(fields))
            raise ValueError(f"it is not a chat or completion request; the record has {found}")
        try:
            seed = self._seed(msgspec.convert(body, _Scope))
            prompts = list(self._prompts(body))
        except msgspec.ValidationError as error:
            raise ValueError(f"the request is not valid: {error}") from None
        output = _output_tokens(fields) // max(len(prompts), 1)
        size = self.block_size
        # zip leaves out a last block that is not full.
        blocks = (zip(*[iter(tokens)] * size, strict=False) for tokens in prompts)
        return [
            Request(time, len(tokens), output, chain(each, seed))
            for tokens, each in zip(prompts, blocks, strict=True)
        ]

    def _seed(self, scope: _Scope) -> int:
        if scope.model and scope.model not in self.models:
            self.models.append(scope.model)
        model = self.models.index(scope.model) if scope.model else 0
        return xxh3_64_intdigest(ascii(scope.cache_salt or None).encode(), model)

    def _prompts(self, body: Fields) -> Iterator[list[int]]:
        if "messages" in body:
            chat = msgspec.convert(body, Chat, strict=False)
            self.media += chat.media()
            yield self._tokenizer().chat(chat)
            return
        completion = msgspec.convert(body, _Completion, strict=False)
        given = completion.prompt
        several = isinstance(given, list) and all(isinstance(item, str | list) for item in given)
        for prompt in given if several else [given]:
            if isinstance(prompt, str):
                yield self._tokenizer().text(prompt, completion.add_special_tokens)
            else:
                try:
                    yield msgspec.convert(prompt, _TokenIds, strict=False)
                except msgspec.ValidationError:
                    forms = "text, token ids, or a list of either"
                    raise ValueError(f"prompt must be {forms}, not {reprlib.repr(given)}") from None

    def _tokenizer(self) -> Tokenizer:
        """It is loaded late, as a log of token ids needs none."""
        if self._loaded is None:
            self.tokenizer = self._wanted or next(iter(self.models), None)
            if self.tokenizer is None:
                raise ValueError("the request names no model; give --model or --tokenizer")
            self._loaded = Tokenizer(self.tokenizer)
        return self._loaded


def _response(fields: Fields) -> Fields:
    response = fields.get("response")
    if not isinstance(response, dict):
        return {}
    return fields_of(body if isinstance(body := response.get("body"), dict) else response)


def _output_tokens(fields: Fields) -> int:
    usage = fields.get("usage") or _response(fields).get("usage")
    usage = fields_of(usage) if isinstance(usage, dict) else {}
    return token_count(usage, "completion_tokens") if "completion_tokens" in usage else 0
