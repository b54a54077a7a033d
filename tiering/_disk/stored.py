"""The data in disk tiers' folders, for the commands that run with no engine."""

import os
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from pathlib import Path

from .._board import place
from .._board.board import Board
from .._board.place import BOARD_FOLDER
from .._config.sizes import format_size
from .._config.words import local_time, plural
from .._contract.stored import Listed, StoredData, Trimmed, Verified
from .._runtime.runtime import Runtime
from . import admin
from .admin import FolderCheck, StoreSummary
from .folders import boards_in, is_shard_name
from .idle_erasure import Shards
from .place import FolderPlace

_SHOWN_DIFFERENCES = 8
_USE = {True: "in use", False: "idle", None: "perhaps in use"}


class StoredFolders(StoredData):
    """The stores under some engines' `disk_path`s."""

    list_key = "stores"
    verify_key = "folders"

    def __init__(self, addresses: Sequence[str]) -> None:
        self._addresses = addresses
        self._roots = [Path(address) for address in addresses]
        self._trees: list[Path] = []  # The roots that may have stores further down.
        admin.require_roots(self._roots)

    @property
    def addresses(self) -> Sequence[str]:
        return self._addresses

    @cached_property
    def _stores(self) -> admin.Stores:
        return admin.find_stores(self._roots)

    def search_below(self, addresses: Sequence[str]) -> None:
        self._trees = [Path(address) for address in addresses if address in self._addresses]

    def sizes(self) -> dict[str, int]:
        stores = self._stores.items()
        return {name: sum(map(admin.record_bytes, parts)) for name, parts in stores}

    def listing(self) -> list[Listed]:
        entries = admin.describe(self._stores)
        listed = []
        for entry in entries:
            differences = _difference_lines(entry, entries[0].fingerprint)
            listed.append(
                Listed(entry.fingerprint, entry.bytes, _lines(entry), entry._asdict(), differences)
            )
        return listed

    def verify(self, fingerprint: str, advance: Callable[[int], None]) -> Iterator[Verified]:
        for folder in self._stores.get(fingerprint, ()):
            result = admin.verify_folder(folder, advance)
            yield Verified(result.ok, f"{result.path}: {_verdict(result)}", result._asdict())

    def require_removable(self, fingerprint: str) -> None:
        admin.require_removable(self._stores.get(fingerprint, []))

    def remove(self, fingerprint: str) -> None:
        admin.remove(self._stores.get(fingerprint, []))

    def trim(self, size: int | None) -> Trimmed | None:
        if size is None:
            return None
        raise ValueError(
            f"{self._addresses[0]} is a folder, which its engines keep within disk_size:"
            " leave out --size, or give a URL such as s3://bucket/prefix or file:///full/path"
        )

    def require_data(self, address: str) -> None:
        if not _stores_below(Path(address)):
            raise ValueError(f"{address} has no kvtier data: give an engine's disk_path")

    def boards(self, runtime: Runtime) -> list[Board]:
        nested = [root for tree in self._trees for root in _stores_below(tree)]
        given = [root for root in self._roots if root not in self._trees]
        roots = admin.real_paths([*given, *nested])
        boards = []
        for root in roots:
            # The root's shards are erased once, however many boards it has.
            starting_in = [root]
            for path in boards_in(root) or [root / BOARD_FOLDER]:
                connection = place.connect(FolderPlace(path, Shards(roots, starting_in)), runtime)
                boards.append(Board(str(root), connection))
                starting_in = []
        return boards


def _stores_below(tree: Path) -> list[Path]:
    """The folders, at any depth, that have a shard or a board, or that cannot be searched."""
    found = []

    def is_ours(name: str) -> bool:
        return is_shard_name(name) or name.startswith(BOARD_FOLDER)

    (top,) = admin.real_paths([tree])
    for root, names, files in os.walk(
        top, onerror=lambda error: found.append(Path(error.filename))
    ):
        # A folder whose `stat` has failed is listed among the files.
        if any(map(is_ours, (*names, *files))):
            found.append(Path(root))
        names[:] = (name for name in names if not is_ours(name) and name != "lost+found")
    return found


def _lines(entry: StoreSummary) -> list[str]:
    written = local_time(entry.last_written) if entry.last_written else "never"
    return [
        f"{entry.fingerprint}  {entry.model or '(unknown model)'}",
        f"  {plural(entry.blocks, 'block')}, {format_size(entry.bytes)} on disk,"
        f" {plural(entry.shards, 'shard')} of {plural(entry.ranks, 'rank')},"
        f" written {written}, {_USE[entry.in_use]}",
    ]


def _difference_lines(entry: StoreSummary, newest: str) -> list[str]:
    differences = entry.differences
    if not differences:
        return []
    lines = [f"  differs from {newest} in:"]
    for fact, own, theirs in differences[:_SHOWN_DIFFERENCES]:
        lines.append(f"    {fact:.80}: {own!r:.60} here, {theirs!r:.60} there")
    if len(differences) > _SHOWN_DIFFERENCES:
        lines.append(f"    and {len(differences) - _SHOWN_DIFFERENCES} more, which --json lists")
    return lines


def _verdict(result: FolderCheck) -> str:
    if result.error:
        return f"not verified: {result.error}"
    records = plural(result.records, "record")
    if result.ok:
        return f"{records}, all intact"
    links = plural(result.damaged_links, "chain link")
    return f"DAMAGED: {result.damaged_records:,} of {records}, and {links}"
