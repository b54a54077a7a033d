"""A block's *extras*: what is in its hash besides tokens, such as a salt or an adapter.

They are packed as a msgpack list. Each item is a list of a tag and the fields for that tag.
"""

import hashlib
from typing import Any

import msgpack

from ...events._types import ExtraKey

_FIELDS = {
    "adapter": [str, str, bytes],  # Name, path and a digest of its files.
    "media": [str, int],  # Identifier, and offset from the block's start.
    "salt": [str],
    "embeds": [bytes],
}


def unpack_extras(packed: bytes | None) -> list[list[Any]]:
    return msgpack.unpackb(packed) if packed else []


def salt_in(packed: bytes | None) -> str | None:
    """The salt in a block's extras. Only a chain's first block has one."""
    return next((key[1] for key in unpack_extras(packed) if key[0] == "salt"), None)


def are_sound(packed: bytes) -> bool:
    """Whether extras that were read from a store have the form that kvtier writes."""
    try:
        keys = unpack_extras(packed)
        return isinstance(keys, list) and all(
            [type(field) for field in fields] == _FIELDS[tag] for tag, *fields in keys
        )
    except (ValueError, TypeError, KeyError):
        return False


def public_key(key: list[Any]) -> ExtraKey:
    """An extra key as events show it. A salt is a secret, and an adapter's path is private."""
    match key:
        case ["salt", salt]:
            return "salt", hashlib.sha256(salt.encode()).hexdigest()
        case ["adapter", name, *_]:
            return "adapter", name
        case ["embeds", digest]:
            return "embeds", digest.hex()
    return tuple(key)
