"""A vLLM request as the ledger reads it.

With EAGLE or MTP drafting, a block's hash also covers a few tokens after the block. Those tokens
are its *lookahead*.
"""

import contextlib
import json
import re
from array import array
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, overload

import msgpack
from vllm.lora.request import LoRARequest
from vllm.v1.core.block_pool import BlockPool
from vllm.v1.request import Request, RequestStatus
from xxhash import xxh3_64_intdigest

from ...tiering._ledger import Shape, make_key
from ...tiering._scheduler import Answer, End
from .._weights.adapters import Adapter
from .named_media import first_named_token

# These bits are mixed into the keys of blocks that must stay in this engine. Earlier releases of
# kvtier stored such blocks under their plain keys, and a lookup must not find those.
_PRIVATE_BITS = int.from_bytes(b"only this engine") << 128
_DIGEST_BYTES = 32  # A key starts with the block's hash, padded to this length.
_TOKEN_BYTES = 4
# Some models end a tool call with a stop token of its own, and others with a token before the stop.
_ENDING_TOKENS = 2
_LIKE_OUR_NAME = re.compile(r"\s*kv[-_ ]?tier", re.IGNORECASE)
# From vLLM's tags for a hash's extra keys to the ledger's.
_TAGS = {"lora": "adapter", "mm": "media", "cache_salt": "salt", "prompt_embeds": "embeds"}


class _Keys(Sequence[bytes]):
    """One group's keys, made on demand from the request's growing list of hashes."""

    def __init__(
        self, hashes: Sequence[bytes], units: int, group: int, adapter: bytes, public: int | None
    ) -> None:
        """vLLM has one hash for each *unit* of tokens, and a block has `units` of those.

        Only the first `public` hashes mean the same to other engines. None stands for all.
        """
        self._public = public
        self._hashes = hashes
        self._units = units
        self._suffix = make_key(b"", group)[_DIGEST_BYTES:]
        # Mixed into the high half, so that events still carry vLLM's own low 64 bits.
        self._adapter = int.from_bytes(adapter, "big") << 128

    def __len__(self) -> int:
        return len(self._hashes) // self._units

    @overload
    def __getitem__(self, index: int) -> bytes: ...
    @overload
    def __getitem__(self, index: slice) -> list[bytes]: ...
    def __getitem__(self, index: int | slice) -> bytes | list[bytes]:
        units = self._units  # A block goes by the hash of its last unit.
        if not isinstance(index, slice):
            block = range(len(self))[index]  # This resolves a negative index, or raises.
            return self.of_unit(block * units + units - 1)
        start, end, stride = index.indices(len(self))
        last_units = slice(start * units + units - 1, end * units, units * stride)
        digests = self._hashes[last_units]
        needs_mixing = self._adapter or self._public is not None
        needs_padding = digests and len(digests[0]) != _DIGEST_BYTES
        if needs_mixing or needs_padding:
            return list(map(self.of_unit, range(len(self._hashes))[last_units]))
        return [digest + self._suffix for digest in digests]

    def of_unit(self, number: int) -> bytes:
        """The key of a block that ends with this hash unit."""
        digest = self._hashes[number]
        mixed = self._adapter
        if self._public is not None and number >= self._public:
            mixed ^= _PRIVATE_BITS
        if mixed or len(digest) != _DIGEST_BYTES:
            digest = (int.from_bytes(digest, "big") ^ mixed).to_bytes(_DIGEST_BYTES, "big")
        return digest + self._suffix


class RequestPrompt:
    """A request as the ledger reads it. The scheduler's thread owns it."""

    def __init__(self, request: Request, shape: Shape, pool: BlockPool, adapter: bytes) -> None:
        self._request = request
        self._shape = shape
        self._pool = pool
        # A client may name an image or other item by a UUID, which can mean other content after a
        # restart. So only the KV before the first such item is *public*, or fit to leave the
        # engine.
        named = first_named_token(request)
        self.public_tokens = None if named is None else max(named - shape.lookahead, 0)
        self.use_adapter(adapter)

    def use_adapter(self, digest: bytes) -> None:
        """Mix the digest of the adapter's files into each key. It is empty without an adapter."""
        self.adapter = digest
        hashes = self._request.block_hashes
        unit = self._pool.hash_block_size
        public = None if self.public_tokens is None else self.public_tokens // unit
        self._keys = [
            _Keys(hashes, group.block_size // unit, number, digest, public)
            for number, group in enumerate(self._shape.groups)
        ]

    def key_at(self, group: int, end: int) -> bytes | None:
        """The key of a block or tail that ends at this token, or None if it has no hash yet."""
        hashes = self._request.block_hashes
        count = end // self._pool.hash_block_size
        return self._keys[group].of_unit(count - 1) if count <= len(hashes) else None

    def tokens_between(self, start: int, end: int) -> bytes:
        """The request's tokens from `start` to `end`, and their lookahead, as 32-bit integers."""
        tokens: Sequence[int] = self._request._all_token_ids
        span = slice(start, end + self._shape.lookahead)
        if isinstance(tokens, array):  # Its own slices are lists, with an object for each token.
            return array.__getitem__(tokens, span).tobytes()
        return array("i", tokens[span]).tobytes()

    def extras_between(self, start: int, end: int) -> bytes:
        keys, _ = self._pool.generate_event_extra_keys(self._request, start, end, 0)
        return self._pack(keys)

    @property
    def prompt_tokens(self) -> int:
        return self._request.num_prompt_tokens

    def keys(self, group: int) -> Sequence[bytes]:
        return self._keys[group]

    def tokens(self, group: int, start: int, end: int) -> Iterable[bytes]:
        """The tokens of each block from number `start` to `end`, each with its lookahead."""
        size = self._shape.groups[group].block_size
        raw = self.tokens_between(start * size, end * size)
        block_bytes = _TOKEN_BYTES * size
        with_lookahead = _TOKEN_BYTES * (size + self._shape.lookahead)
        starts = range(0, block_bytes * (end - start), block_bytes)
        return [raw[at : at + with_lookahead] for at in starts]

    def extras(self, group: int, start: int, end: int) -> Iterable[bytes] | None:
        """The packed extra keys of each block from `start` to `end`, or None if none has any."""
        request = self._request
        size = self._shape.groups[group].block_size
        has_media = request.mm_features or request.prompt_embeds is not None
        has_salt = request.cache_salt and start == 0  # Only a chain's first block has the salt.
        if not (has_media or request.lora_request or has_salt):
            return None
        packed: dict[bytes, bytes] = {}  # So that an adapter's blocks share one object.
        extras = []
        media = 0  # The index of the first media item that can reach into the next block.
        for at in range(start * size, end * size, size):
            keys, media = self._pool.generate_event_extra_keys(request, at, at + size, media)
            extra = self._pack(keys)
            extras.append(packed.setdefault(extra, extra))
        return extras

    def _pack(self, keys: Iterable[tuple[Any, ...]] | None) -> bytes:
        return msgpack.packb([self._tagged(key) for key in keys]) if keys else b""

    def _tagged(self, key: tuple[Any, ...]) -> list[Any]:
        """One of vLLM's extra keys in the ledger's form, where an adapter also has its digest."""
        tag = key[0]
        tagged = [_TAGS[tag], *key[1:]]
        if tag == "lora":
            tagged.append(self.adapter)
        return tagged


def options_of(request: Request) -> object:
    """What the client asks of kvtier, or None. A string stands for options that cannot be read.

    The options are in `kv_transfer_params`. For a gateway that replaces those, they can be in
    `vllm_xargs` as JSON. A misspelt or misplaced name counts as unreadable, and is not ignored.
    """
    found = []
    for place in (request.kv_transfer_params, _extra_args(request)):
        if isinstance(place, dict):
            for key, value in place.items():
                if _LIKE_OUR_NAME.match(str(key)) and value is not None and not _is_report(value):
                    found.append(value if key == "kvtier" else f"given as {key}")
        elif _LIKE_OUR_NAME.search(str(place)):
            found.append("given inside text")
    if not found:
        return None
    if len(found) > 1:
        return "given twice"
    (options,) = found
    if isinstance(options, str) and options.lstrip().startswith("{"):
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(options)
    return options


def _is_report(value: object) -> bool:
    """Whether this is kvtier's own report on a request, and not a client's options.

    A proxy passes a prefill's `kv_transfer_params` on to the decode, with any report in them.
    """
    return isinstance(value, dict) and value.keys() == {"tokens", "computed", "waited_ms", "reason"}


def _extra_args(request: Request) -> object:
    """What the client gave as `vllm_xargs`. A pooling request has no place for them."""
    return request.sampling_params.extra_args if request.sampling_params else None


class SessionTerms(NamedTuple):
    """What decides whether a request's KV may be stored.

    A streaming session's later chunks can change it, and vLLM tells no connector of them.
    """

    first_named_token: int | None
    extra_args: object


def session_terms(request: Request) -> SessionTerms:
    return SessionTerms(first_named_token(request), _extra_args(request))


def hit_limit(request: Request) -> int:
    """The most tokens that a hit may have: never the last, and 0 if no cache may be read."""
    return 0 if request.skip_reading_external_kv else request.get_max_cache_hit_length()


def answer_of(request: Request) -> Answer:
    last_tokens = array("i", request.output_token_ids[-_ENDING_TOKENS:])
    return Answer(request.num_output_tokens, xxh3_64_intdigest(last_tokens.tobytes()))


def end_of(request: Request) -> End:
    # A step under way may have been counted, and the last token never gets KV.
    computed = min(
        request.num_computed_tokens, request.num_tokens - bool(request.num_output_tokens)
    )
    return End(answer_of(request), computed, str(request.get_finished_reason()))


def is_preempted(request: Request) -> bool:
    """Whether it waits after a preemption. vLLM may have resumed or ended it since it said so."""
    return bool(request.status == RequestStatus.PREEMPTED)


def is_prefilled_elsewhere(request: Request) -> bool:
    """Whether another engine has computed the prompt, for a connector such as NIXL to fetch."""
    params = request.kv_transfer_params
    return isinstance(params, dict) and bool(params.get("do_remote_prefill"))


def keep_prefix(request: Request, tokens: int) -> None:
    """Have vLLM keep the first tokens of a failed load that it has just discarded.

    It does the same by itself when a connector names the blocks that failed.
    """
    request.num_computed_tokens = tokens
    stats = request.prefill_stats
    if stats and not request.num_preemptions:
        local = min(stats.num_local_cached_tokens, tokens)
        stats.set(request.num_prompt_tokens, local, tokens - local)


def has_steady_hashes(request: Request, shape: Shape) -> bool:
    """Whether the request's blocks keep their hashes for as long as it runs.

    With lookahead, vLLM can hash a streaming session's blocks anew, since the token after a block
    may be discarded when more input arrives.
    """
    return not (request.resumable and shape.lookahead)


def adapter_of(lora: LoRARequest) -> Adapter:
    return Adapter(lora.lora_path, lora.is_3d_lora_weight)
