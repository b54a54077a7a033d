"""The tier's files as `kvtier store` and `kvtier purge` see them, with no engine."""

from collections.abc import Callable, Iterator, Sequence

from kvtier.tiering._board.board import Board
from kvtier.tiering._board.place import BOARD_FOLDER
from kvtier.tiering._config.sizes import format_size
from kvtier.tiering._config.words import local_time, plural
from kvtier.tiering._contract.stored import Listed, StoredData, Trimmed, Verified
from kvtier.tiering._runtime.runtime import Runtime

from .files import BlockFile, list_files, read_file, remove_files, root_of, surplus, total_size
from .place import FilesPlace


class StoredFiles(StoredData):
    """The files at some `folder://` URLs."""

    list_key = "folder_tier"
    verify_key = "folder_tier"

    def __init__(self, urls: Sequence[str]) -> None:
        self._urls = urls
        for url in urls:
            # A purge of a mistyped URL must not report that nothing is left there.
            if not root_of(url).is_dir():
                raise ValueError(f"{url} is not a folder: give an engine's folder_url")

    @property
    def addresses(self) -> Sequence[str]:
        return self._urls

    def sizes(self) -> dict[str, int]:
        return {name: total_size(files) for name, files in self._by_fingerprint().items()}

    def listing(self) -> list[Listed]:
        listed = [_describe(name, files) for name, files in self._by_fingerprint().items()]
        return sorted(listed, key=lambda entry: -entry.fields["last_written"])

    def verify(self, fingerprint: str, advance: Callable[[int], None]) -> Iterator[Verified]:
        files = self._by_fingerprint().get(fingerprint)
        if not files:
            return
        damaged = []
        for file in files:
            if _is_damaged(file):
                damaged.append(str(file.path))
            advance(file.size)
        count = plural(len(files), "file")
        verdict = f"DAMAGED: {len(damaged):,} of {count}" if damaged else f"{count}, all intact"
        fields = {"fingerprint": fingerprint, "ok": not damaged, "damaged": damaged}
        yield Verified(not damaged, f"{fingerprint}, folder: {verdict}", fields)

    def require_removable(self, fingerprint: str) -> None:
        """An engine holds nothing in the folder. A file that has gone is a miss."""

    def remove(self, fingerprint: str) -> None:
        remove_files(self._by_fingerprint().get(fingerprint, []))

    def trim(self, size: int | None) -> Trimmed | None:
        if size is None:  # A folder does not know its engines' `folder_size`.
            return None
        files = self._files()
        evicted = surplus(files, size)
        remove_files(evicted)
        freed = total_size(evicted)
        advice = "Its engines will fill it up to their folder_size again."
        return Trimmed(len(evicted), freed, total_size(files) - freed, advice)

    def require_data(self, address: str) -> None:
        root = root_of(address)
        if not list_files(root) and not (root / BOARD_FOLDER).is_dir():
            raise ValueError(f"{address} has no kvtier data: give an engine's folder_url")

    def boards(self, runtime: Runtime) -> list[Board]:
        return [FilesPlace(url).board(runtime) for url in self._urls]

    def _files(self) -> list[BlockFile]:
        return [file for url in self._urls for file in list_files(root_of(url))]

    def _by_fingerprint(self) -> dict[str, list[BlockFile]]:
        found: dict[str, list[BlockFile]] = {}
        for file in self._files():
            found.setdefault(file.fingerprint, []).append(file)
        return found


def _is_damaged(file: BlockFile) -> bool:
    """No engine reads a draft, or a file that has been evicted since the listing."""
    try:
        return not file.is_draft and read_file(file.path) is None
    except FileNotFoundError:
        return False


def _describe(fingerprint: str, files: list[BlockFile]) -> Listed:
    size = total_size(files)
    last_written = max(file.written for file in files)
    count = plural(len(files), "file")
    lines = [fingerprint, f"  {count}, {format_size(size)}, written {local_time(last_written)}"]
    fields = {
        "fingerprint": fingerprint,
        "files": len(files),
        "bytes": size,
        "last_written": last_written,
    }
    return Listed(fingerprint, size, lines, fields)
