"""A vLLM request as the ledger reads it."""

import contextlib
import json
import re
from array import array
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, overload

import msgpack
from vllm.lora.request import LoRARequest
from vllm.v1.core.block_pool import BlockPool
from vllm.v1.request import Request

from ...tiering._ledger import Shape, make_key
from .._weights.adapters import Adapter
from .named_media import first_named_token

# Mixed into the keys of blocks that are never stored, so as not to find those of earlier releases.
_PRIVATE_BITS = int.from_bytes(b"only this engine") << 128
_LIKE_OUR_NAME = re.compile(r"\s*kv[-_ ]?tier", re.IGNORECASE)
_TAGS = {"lora": "adapter", "mm": "media", "cache_salt": "salt", "prompt_embeds": "embeds"}


class _Keys(Sequence[bytes]):
    """One group's keys, made on demand from the request's growing list of hashes."""

    def __init__(
        self, hashes: Sequence[bytes], step: int, group: int, adapter: bytes, public: int | None
    ) -> None:
        """Only the first `public` hashes mean the same to other engines. None stands for all."""
        self._public = public
        self._hashes = hashes
        self._step = step
        self._group = group
        self._suffix = make_key(b"", group)[32:]
        # Mixed into the high half, so that events still carry vLLM's own low 64 bits.
        self._adapter = int.from_bytes(adapter, "big") << 128

    def __len__(self) -> int:
        return len(self._hashes) // self._step

    @overload
    def __getitem__(self, index: int) -> bytes: ...
    @overload
    def __getitem__(self, index: slice) -> list[bytes]: ...
    def __getitem__(self, index: int | slice) -> bytes | list[bytes]:
        step = self._step  # A block of several hash units goes by the hash of its last.
        if isinstance(index, slice):
            start, end, stride = index.indices(len(self))
            units = slice(start * step + step - 1, end * step, step * stride)
            digests = self._hashes[units]
            if self._adapter or self._public is not None or (digests and len(digests[0]) != 32):
                return list(map(self.of_unit, range(len(self._hashes))[units]))
            return [digest + self._suffix for digest in digests]
        return self.of_unit(range(len(self))[index] * step + step - 1)

    def of_unit(self, number: int) -> bytes:
        """The key of a block that ends with this hash unit."""
        digest = self._hashes[number]
        mixed = self._adapter
        if self._public is not None and number >= self._public:
            mixed ^= _PRIVATE_BITS
        if mixed or len(digest) != 32:
            digest = (int.from_bytes(digest, "big") ^ mixed).to_bytes(32, "big")
        return digest + self._suffix


class RequestPrompt:
    """A request as the ledger reads it. The scheduler's thread owns it."""

    def __init__(self, request: Request, shape: Shape, pool: BlockPool, adapter: bytes) -> None:
        self._request = request
        self._shape = shape
        self._pool = pool
        # A UUID can mean other media after a restart, so the KV from there on is this engine's.
        named = first_named_token(request)
        self.public_tokens = None if named is None else max(named - shape.lookahead, 0)
        self.use_adapter(adapter)

    def use_adapter(self, digest: bytes) -> None:
        """The digest of the adapter's files is mixed into each key."""
        self.adapter, hashes, unit = digest, self._request.block_hashes, self._pool.hash_block_size
        sizes = (group.block_size for group in self._shape.groups)
        public = None if self.public_tokens is None else self.public_tokens // unit
        self._keys = [
            _Keys(hashes, size // unit, group, digest, public) for group, size in enumerate(sizes)
        ]

    def key_at(self, group: int, end: int) -> bytes | None:
        hashes = self._request.block_hashes
        count = end // self._pool.hash_block_size
        return self._keys[group].of_unit(count - 1) if count <= len(hashes) else None

    def tokens_between(self, start: int, end: int) -> bytes:
        return array(
            "i", self._request.all_token_ids[start : end + self._shape.lookahead]
        ).tobytes()

    def extras_between(self, start: int, end: int) -> bytes:
        keys, _ = self._pool.generate_event_extra_keys(self._request, start, end, 0)
        return self._pack(keys)

    @property
    def prompt_tokens(self) -> int:
        return self._request.num_prompt_tokens

    def keys(self, group: int) -> Sequence[bytes]:
        return self._keys[group]

    def tokens(self, group: int, start: int, end: int) -> Iterable[bytes]:
        size = self._shape.groups[group].block_size
        ahead = self._shape.lookahead
        raw = self.tokens_between(start * size, end * size)
        steps = range(0, 4 * size * (end - start), 4 * size)
        return [raw[at : at + 4 * (size + ahead)] for at in steps]

    def extras(self, group: int, start: int, end: int) -> Iterable[bytes] | None:
        request = self._request
        size = self._shape.groups[group].block_size
        varies = request.mm_features or request.prompt_embeds is not None
        if not (varies or request.lora_request or (request.cache_salt and not start)):
            return None
        packed: dict[bytes, bytes] = {}  # So that an adapter's blocks share one object.
        extras = []
        media = 0
        for at in range(start * size, end * size, size):
            keys, media = self._pool.generate_event_extra_keys(request, at, at + size, media)
            extra = self._pack(keys)
            extras.append(packed.setdefault(extra, extra))
        return extras

    def _pack(self, keys: Iterable[tuple[Any, ...]] | None) -> bytes:
        return msgpack.packb([self._tagged(key) for key in keys]) if keys else b""

    def _tagged(self, key: tuple[Any, ...]) -> list[Any]:
        return [_TAGS[key[0]], *key[1:], *([self.adapter] if key[0] == "lora" else [])]


def options_of(request: Request) -> object:
    """What the client asks of kvtier, or None. Text stands for options that cannot be read.

    They are in `kv_transfer_params`, or in `vllm_xargs` as JSON, for a gateway that replaces those.
    """
    extra = request.sampling_params.extra_args if request.sampling_params else None
    found = []
    for place in (request.kv_transfer_params, extra):
        if isinstance(place, dict):
            for key, value in place.items():
                if _LIKE_OUR_NAME.match(str(key)) and value is not None:
                    found.append(value if key == "kvtier" else f"given as {key}")
        elif _LIKE_OUR_NAME.search(str(place)):
            found.append("given inside text")
    if len(found) != 1:
        return "given twice" if found else None
    (options,) = found
    if isinstance(options, str) and options.lstrip().startswith("{"):
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(options)
    return options


class SessionTerms(NamedTuple):
    """What decides whether a request's KV may be stored.

    A streaming session's later chunks can change it, and vLLM tells no connector of them.
    """

    first_named_token: int | None
    extra_args: object


def session_terms(request: Request) -> SessionTerms:
    extra = request.sampling_params.extra_args if request.sampling_params else None
    return SessionTerms(first_named_token(request), extra)


def hit_limit(request: Request) -> int:
    """Always short of the last token, and 0 for a request that must not read any cache."""
    return 0 if request.skip_reading_external_kv else request.get_max_cache_hit_length()


def is_prefilled_elsewhere(request: Request) -> bool:
    params = request.kv_transfer_params
    return isinstance(params, dict) and bool(params.get("do_remote_prefill"))


def keep_prefix(request: Request, tokens: int) -> None:
    """vLLM has just discarded a failed load. Have it keep these first tokens, as it does when a
    connector names the blocks that failed."""
    request.num_computed_tokens = tokens
    if (stats := request.prefill_stats) and not request.num_preemptions:
        local = min(stats.num_local_cached_tokens, tokens)
        stats.set(request.num_prompt_tokens, local, tokens - local)


def has_steady_hashes(request: Request, shape: Shape) -> bool:
    """With lookahead, vLLM hashes a streaming session's earlier blocks anew."""
    return not (request.resumable and shape.lookahead)


def adapter_of(lora: LoRARequest) -> Adapter:
    return Adapter(lora.lora_path, lora.is_3d_lora_weight)
