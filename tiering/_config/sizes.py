"""Byte sizes as people type and read them."""

import re
import reprlib
from decimal import Decimal

_SIZE = re.compile(r"(\d{1,20}(?:\.\d{0,20})?|\.\d{1,20})\s*(?:([kmgtp])(i?))?(b|bytes?)?")
_POWERS = "kmgtp"
# A smaller bare number is far more likely to be gigabytes or megabytes with the unit left off.
_LEAST_BARE_COUNT = 16_384
_MOST = 1 << 60


def parse_size(given: object) -> int:
    """Bytes in `64GiB`, `64 GB`, `512Mi` or a plain count. Units without an `i` are decimal."""
    if isinstance(given, float) and given.is_integer():
        given = int(given)
    text = str(given).strip().lower() if isinstance(given, str | int | float) else ""
    if re.match(r"[\d.]+,\d", text):
        raise ValueError(f"{reprlib.repr(given)} is ambiguous; write it without a comma, as 1.5GiB")
    match = _SIZE.fullmatch(text)
    if not match:
        raise ValueError(f"{reprlib.repr(given)} is not a size; write one such as 64GiB or 500MB")
    number, prefix, binary, suffix = match.groups()
    if not prefix and not suffix and 0 < Decimal(number) < _LEAST_BARE_COUNT:
        raise ValueError(f"{number} is missing a unit; write {number}GiB, if that is what you mean")
    unit = (1024 if binary else 1000) ** (_POWERS.index(prefix) + 1) if prefix else 1
    size = int(Decimal(number) * unit)
    if size > _MOST:
        raise ValueError(f"{text} is more than any machine has")
    return size


def format_size(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB", "TiB"):
        if size < 1024:
            return f"{round(size, 2 if size < 10 else 1):g}{unit}"
        size /= 1024
    return f"{size:.4g}PiB"
