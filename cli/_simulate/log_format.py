"""Records that are requests to generate text, by themselves or inside a wrapper."""

import reprlib
from collections.abc import Iterator
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct
from xxhash import xxh3_64_intdigest

from ...tiering._ledger.origins import tenant_of
from ...tiering._usage.tenants import digest_of
from .chat import Chat
from .log_record import Api, LogRecord
from .other_apis import as_chat
from .records import Fields, duration_of
from .tokenizer import Tokenizer, TokenizerError
from .trace import Request, chain

DEFAULT_BLOCK_SIZE = 16

_TokenIds = list[Annotated[int, Meta(ge=0)]]


class _Scope(Struct):
    """What keeps equal prompts from sharing blocks."""

    model: str | None = None
    cache_salt: str | None = None


class _Completion(Struct):
    prompt: str | list[Any]
    add_special_tokens: bool = True


class LogFormat:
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
        return LogRecord(fields).timestamp()

    def requests(self, fields: Fields) -> list[Request]:
        """One request for each prompt in the record. Raises `ValueError`."""
        record = LogRecord(fields)
        api = record.api()
        try:
            scope = msgspec.convert(
                {name: record.find(name) for name in _Scope.__struct_fields__}, _Scope
            )
            seed = self._seed(scope)
            prompts = list(self._prompts(api, record))
        except msgspec.ValidationError as error:
            raise ValueError(f"the request is not valid: {error}") from None
        output = record.output_tokens() or 0
        if api is Api.TEXT and not output:
            output = len(self._tokenizer().text(record.body["output"], special_tokens=False))
        return [
            Request(
                time=0.0,
                input_tokens=len(tokens),
                output_tokens=output // len(prompts),
                hashes=chain(_full_blocks(tokens, self.block_size), seed),
                duration=duration_of(fields),
                finish_reason=record.finish_reason(),
                tenant=digest_of(tenant_of(scope.cache_salt)),
            )
            for tokens in prompts
        ]

    def _seed(self, scope: _Scope) -> int:
        """The start of a request's chain of hashes, which differs by model and by salt."""
        if scope.model and scope.model not in self.models:
            self.models.append(scope.model)
        model = self.models.index(scope.model) if scope.model else 0
        return xxh3_64_intdigest(ascii(scope.cache_salt or None).encode(), model)

    def _prompts(self, api: Api, record: LogRecord) -> Iterator[list[int]]:
        """The tokens of each prompt in a request."""
        extra = record.body.get("extra_body")
        body = record.body | extra if isinstance(extra, dict) else record.body
        if api is Api.TEXT:
            body = {"prompt": body["input"]}
        elif api is not Api.COMPLETION:
            if api is not Api.CHAT:
                body = as_chat(api, body)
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
                raise TokenizerError("the request names no model; give --model or --tokenizer")
            self._loaded = Tokenizer(self.tokenizer)
        return self._loaded


def _full_blocks(tokens: list[int], size: int) -> Iterator[tuple[int, ...]]:
    """A prompt's tokens in blocks. A last block that is not full is left out."""
    for start in range(0, len(tokens) - size + 1, size):
        yield tuple(tokens[start : start + size])
