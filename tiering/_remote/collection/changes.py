"""`Changes`: what has happened to a bucket's objects, as reports and the catalog's journal say it.

An object is known by its *stem* (`names.py`), or more briefly by the stem's *digest*.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import Annotated, NamedTuple

import msgspec
import numpy as np
import numpy.typing as npt
from xxhash import xxh3_64_intdigest

from .. import names

LINE = np.dtype([("digest", "<u8"), ("used", "<u4"), ("written", "<u4"), ("born", "<u4")])
"""One object's digest and its `Times`."""
Lines = npt.NDArray[np.void]
Digests = npt.NDArray[np.uint64]
MOST_PIECES_OR_RANKS = 4096
_Count = Annotated[int, msgspec.Meta(ge=1, le=MOST_PIECES_OR_RANKS)]


class Times(NamedTuple):
    """What is known of one object, in seconds since 1970. 0 stands for unknown."""

    used: int = 0
    written: int = 0  # When the copy that has this `born` was written. A rewrite may have another.
    born: int = 0


class StoredObject(NamedTuple):
    stem: Annotated[str, msgspec.Meta(pattern=rf"\A{names.STEM}\Z")]
    pieces: _Count
    ranks: _Count
    size: Annotated[int, msgspec.Meta(ge=0)]  # Of all its parts.


class Changes(msgspec.Struct, array_like=True, frozen=True):
    """The fields are applied in this order."""

    written: list[StoredObject] = []
    times: bytes = b""  # An array of `LINE`.
    removed: bytes = b""  # An array of digests.

    def __post_init__(self) -> None:
        if len(self.times) % LINE.itemsize or len(self.removed) % np.dtype("<u8").itemsize:
            raise ValueError("an array is cut short")


def digest(stem: str) -> int:
    return xxh3_64_intdigest(stem.encode())


def digests_of(stems: Iterable[str]) -> Digests:
    return np.fromiter(map(digest, stems), "<u8")


def pack_times(by_stem: Mapping[str, Times]) -> bytes:
    return np.array([(digest(stem), *times) for stem, times in by_stem.items()], LINE).tobytes()


def pack_removed(paths: Iterable[str]) -> bytes:
    return np.unique(digests_of(map(names.stem_of, paths))).tobytes()


def merged(each: Iterable[Changes]) -> Iterator[Changes]:
    """The same changes in the same order, in as few `Changes` as can hold them."""
    written: list[StoredObject] = []
    times: list[bytes] = []
    for changes in each:
        written += changes.written
        times.append(changes.times)
        if changes.removed:
            yield Changes(written, b"".join(times), changes.removed)
            written = []
            times = []
    if written or any(times):
        yield Changes(written, b"".join(times))
