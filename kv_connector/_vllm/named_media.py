"""Tells media that a client named with a UUID from media that vLLM named by its content."""

import functools
import inspect
import re
import threading
from typing import Any

from vllm.renderers.base import BaseRenderer
from vllm.v1.engine.input_processor import InputProcessor
from vllm.v1.request import Request

from ...tiering._ledger import unpack_extras

_TAG = "uuid:"
# An adapter for the encoder puts a hash in front, and some models add the item's number.
_CONTENT_HASH = re.compile(r"([0-9a-f]{64}:)?(content:)?[0-9a-f]{64,128}(@\d+)?")
# A name is needed only from a request's rendering until it is sent to the engine.
_MOST_NAMES = 100_000


def first_named_token(request: Request) -> int | None:
    """Where the first item starts that is not known to be named by its content."""
    named = (item for item in request.mm_features if not _CONTENT_HASH.fullmatch(item.identifier))
    return min((item.mm_position.offset for item in named), default=None)


def has_named_media(extras: bytes) -> bool:
    """Whether a stored block has media that a client named. Earlier releases stored such blocks."""
    names = (key[1] for key in unpack_extras(extras) if key[0] == "media")
    return not all(map(_CONTENT_HASH.fullmatch, names))


@functools.cache
def tag_named_media() -> None:
    """Hook the API server, which alone sees the UUIDs, so that it tags the media that has one.

    vLLM hashes a UUID together with any processor options, and the result looks like a hash of
    content. So that item's identifier gets the tag that vLLM gives to a bare UUID.
    """
    process: Any = BaseRenderer._process_multimodal
    identify = InputProcessor._get_mm_identifier
    signature = inspect.signature(process)
    names: dict[str, None] = {}  # The hashes that came from UUIDs, with the latest last.
    lock = threading.Lock()

    def remember(name: str) -> None:
        with lock:
            names.pop(name, None)
            names[name] = None
            if len(names) > _MOST_NAMES:
                del names[next(iter(names))]

    @functools.wraps(process)
    def process_and_remember(*args: Any, **kwargs: Any) -> Any:
        inputs = process(*args, **kwargs)
        given = signature.bind(*args, **kwargs).arguments["mm_uuids"] or {}
        has_uuids = any(any(uuids) for uuids in given.values() if uuids)
        for modality, hashes in inputs["mm_hashes"].items():
            for name in _hashes_of_uuids(hashes, given.get(modality), has_uuids):
                remember(name)
        return inputs

    @functools.wraps(identify)
    def identify_and_tag(processor: Any, mm_hash: str, lora_request: Any) -> str:
        identifier = identify(processor, mm_hash, lora_request)
        with lock:
            is_named = mm_hash in names
        return _TAG + identifier if is_named else identifier

    BaseRenderer._process_multimodal = process_and_remember  # type: ignore[method-assign]
    InputProcessor._get_mm_identifier = identify_and_tag  # type: ignore[method-assign, assignment]


def _hashes_of_uuids(hashes: list[str], uuids: Any, has_uuids: bool) -> list[str]:
    """The hashes of one modality that come from a UUID, though they look like hashes of content.

    `uuids` is what the client gave for this modality, and `has_uuids` whether it gave any at all.
    """
    uuids = [uuids] if isinstance(uuids, str) else list(uuids or ())
    if len(uuids) == len(hashes):
        named = [name for name, uuid in zip(hashes, uuids, strict=True) if uuid is not None]
    else:  # A processor can split or merge items, so any of them may come from a UUID.
        named = hashes if has_uuids else []
    return [name for name in named if _CONTENT_HASH.fullmatch(name)]
