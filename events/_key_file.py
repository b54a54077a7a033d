"""The file that holds a key, for events or for a bucket: 32 random bytes as 64 hex digits."""

import json
import os
import re
import secrets
from functools import partial

KeyFile = str | os.PathLike[str]

MAKE_KEY = "kvtier key FILE"
_DIGITS = 64
_MAX_FILE_BYTES = 1024


def write_key(path: KeyFile) -> None:
    """Put a new key in a new file that only its owner can read. Raises `OSError`."""
    with open(path, "x", encoding="ascii", opener=partial(os.open, mode=0o600)) as file:
        file.write(secrets.token_hex(_DIGITS // 2) + "\n")
        file.flush()
        os.fsync(file.fileno())


def read_key(path: KeyFile, option: str) -> bytes:
    """Raises a `ValueError` that names `option` and the cause, and never shows a key."""
    path = os.path.expanduser(path)
    try:
        with open(path, "rb") as file:
            content = file.read(_MAX_FILE_BYTES + 1)
    except OSError as error:
        if re.search(r"[0-9a-fA-F]{32}", os.path.basename(path)):
            problem = f"{option}: give the path of a file that holds the key, and not the key"
        else:
            problem = f"{option}={path!r} cannot be read: {error.strerror}"
    else:
        # Windows PowerShell saves text as UTF-16, and some editors start it with a byte order mark.
        digits = "".join(content.decode(json.detect_encoding(content), "replace").split())
        flaw = _flaw(digits, len(content))
        if not flaw:
            return bytes.fromhex(digits)
        problem = (
            f"{option}={path!r} must hold {_DIGITS} hex digits and nothing else, but {flaw}:"
            f" make a key with `{MAKE_KEY}`"
        )
    # It is raised out here so that it does not carry the OSError, whose file name may be a key.
    raise ValueError(problem)


def _flaw(digits: str, file_bytes: int) -> str | None:
    if file_bytes > _MAX_FILE_BYTES:
        return f"it has over {_MAX_FILE_BYTES} bytes"
    if not digits:
        return "it is empty"
    if not re.fullmatch(r"[0-9a-fA-F]+", digits):
        return "it has other characters"
    if len(digits) != _DIGITS:
        return f"it has {len(digits)}"
    return None
