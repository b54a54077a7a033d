"""The data in disk tiers' folders, for the commands that run with no engine."""

from collections.abc import Callable, Collection, Iterator, Sequence
from functools import cached_property
from pathlib import Path

from .._config.sizes import format_size
from .._config.words import local_time, plural
from .._contract.stored import Listed, StoredData, Trimmed, Verified
from .._ledger.origins import Erasure
from .._runtime.receipts import Receipt
from . import admin
from .admin import FolderCheck, StoreSummary
from .idle_erasure import erase_idle_shards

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

    def trim(self, size: int | None) -> Trimmed:
        raise ValueError(
            f"{self._addresses[0]} is a folder, which its engines keep within disk_size:"
            " give a URL, such as s3://bucket/prefix or file:///full/path"
        )

    def erase(self, erasure: Erasure, finished: Collection[str]) -> Iterator[Receipt]:
        return erase_idle_shards(self._roots, erasure, finished, self._trees)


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
