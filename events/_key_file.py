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
_LOOKS_LIKE_A_KEY = re.compile(r"[0-9a-fA-F]{32}")


def write_key(path: KeyFile) -> None:
    """Put a new key in a new file that only its owner can read. Raises `OSError`."""
    with open(path, "x", encoding="ascii", opener=partial(os.open, mode=0o600)) as file:
        file.write(secrets.token_hex(_DIGITS // 2) + "\n")
        file.flush()
        os.fsync(file.fileno())


def read_key(path: KeyFile, option: str) -> bytes:
    """Read a key file. Raises a `ValueError` that names `option` and the cause, but no key."""
    path = os.path.expanduser(path)
    content = _read_start(path, option)
    # Windows PowerShell saves text as UTF-16, and some editors start it with a byte order mark.
    text = content.decode(json.detect_encoding(content), "replace")
    digits = "".join(text.split())
    flaw = _flaw(digits, len(content))
    if flaw:
        raise ValueError(
            f"{option}={path!r} must hold {_DIGITS} hex digits and nothing else, but {flaw}:"
            f" make a key with `{MAKE_KEY}`"
        )
    return bytes.fromhex(digits)


def _read_start(path: str, option: str) -> bytes:
    """Read as much of a file as is needed to tell whether it is a key file."""
    try:
        with open(path, "rb") as file:
            return file.read(_MAX_FILE_BYTES + 1)
    except OSError as error:
        cause = error.strerror
    # These errors are raised outside the handler so that they do not carry the OSError, whose file
    # name may be a key.
    if _LOOKS_LIKE_A_KEY.search(os.path.basename(path)):
        raise ValueError(f"{option}: give the path of a file that holds the key, and not the key")
    raise ValueError(f"{option}={path!r} cannot be read: {cause}")


def _flaw(digits: str, file_bytes: int) -> str | None:
    """Why a file's content is not a key, or None if it is one."""
    if file_bytes > _MAX_FILE_BYTES:
        return f"it has over {_MAX_FILE_BYTES} bytes"
    if not digits:
        return "it is empty"
    if not re.fullmatch(r"[0-9a-fA-F]+", digits):
        return "it has other characters"
    if len(digits) != _DIGITS:
        return f"it has {len(digits)}"
    return None
