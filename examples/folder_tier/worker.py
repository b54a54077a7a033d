"""The tier's half in a worker, which moves the bytes between the arena and the files."""

import os
from pathlib import Path

from kvtier.tiering._config.settings import SetupError
from kvtier.tiering._interfaces import Missing, Reader
from kvtier.tiering._runtime.messages import Read
from kvtier.tiering._worker.worker import WorkerParts

from .files import Block, make_folder, read_file, sync_folder, write_file


class FolderWorker(Reader):
    """Every worker has one, also while the tier is off. It does nothing before `open_folder`."""

    stall_seconds = 5.0

    def __init__(self, worker: WorkerParts) -> None:
        self._worker = worker
        self._folder = Path()
        self._rank = 0
        # These calls block, so they run on a thread of their own and not on the channel's.
        thread = worker.runtime.thread_pool("write", 1)
        worker.handlers.add(thread.submit, open_folder=self._open, write_files=self._write)

    def read(self, piece: Read, first: int) -> list[bytes]:
        """Fill the buffers from `first` on, and give the keys of the damaged files."""
        buffers = self._worker.arena.buffers
        damaged = []
        for number, key in enumerate(piece.keys):
            block = Block(tenant=piece.origin, born=piece.places[number], key=key)
            try:
                kv = self.read_block(block)
            except FileNotFoundError:
                raise Missing([key]) from None
            if kv is None:
                damaged.append(key)
            else:
                buffers[first + number] = kv
        return damaged

    def read_block(self, block: Block) -> memoryview | None:
        """This rank's part of a block, or None if it is damaged."""
        return read_file(self.path_of(block))

    def path_of(self, block: Block) -> Path:
        return self._folder / block.file_name(self._rank)

    def _open(self, folder: bytes, rank: int) -> None:
        self._folder = Path(os.fsdecode(folder))
        self._rank = rank
        try:
            make_folder(self._folder)
        except OSError as error:
            raise SetupError(f"kvtier: folder_url cannot be used: {error}") from None
        self._worker.add_reader("folder", self)

    def _write(self, blocks: list[Block], buffers: list[int]) -> None:
        make_folder(self._folder)  # `kvtier store remove` may have deleted it.
        for block, buffer in zip(blocks, buffers, strict=True):
            write_file(self.path_of(block), self._worker.arena.buffers[buffer].data)
        sync_folder(self._folder)
