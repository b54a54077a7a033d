"""Turns the values in vLLM's config into text that can be compared between runs."""

import dataclasses
import enum
import hashlib
import json
from typing import Any

_DIGEST_CHARACTERS = 24

# These keys say where a config came from, and not what it is.
_PROVENANCE = ("_name_or_path", "name_or_path", "_commit_hash", "transformers_version")


def digest(value: object) -> str:
    """Stands in for a value that may be a secret, since the facts are stored as text."""
    text = json.dumps(plain(value), sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:_DIGEST_CHARACTERS]


def plain(value: Any) -> Any:
    """JSON that is the same in every process, with no paths and no addresses in it."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    elif hasattr(value, "to_dict"):
        value = value.to_dict()
    if isinstance(value, enum.Enum):
        return value.name
    if isinstance(value, dict):
        return {str(key): plain(item) for key, item in value.items() if key not in _PROVENANCE}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(map(str, value))
    return value if isinstance(value, str | int | float | None) else str(value)
