"""What the scheduler knows of the folder, and the one way in which it changes the folder."""

from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeVar

from kvtier.tiering._interfaces import SinkState
from kvtier.tiering._runtime.waiting import Condition, Semaphore, Task, Wait
from kvtier.tiering._scheduler.tier import TierParts

from .files import Block, BlockFile, list_files, remove_files, surplus, total_size

T = TypeVar("T")

_SECONDS_BETWEEN_SCANS = 5.0


class Plan(NamedTuple):
    """Where an engine's files go, and how many of them there may be."""

    root: Path
    fingerprint: str
    ranks: int  # A block has a file for each.
    size: int  # The most bytes of files under the root, of all fingerprints together.


class Scan(NamedTuple):
    """What one pass over the folder removed, and what it left."""

    removed: int  # The files that it was asked to remove.
    evicted: int  # The files that it removed for room.
    used: int  # The bytes that are left.
    blocks: dict[bytes, Block]  # The engine's blocks that have a file for every rank, by key.


class Catalog:
    """The blocks in the folder, as of the last scan and this engine's writes since.

    The manager's lock guards it, so it leaves all I/O to a thread. Scans and writes take turns.
    Otherwise a scan could miss a file that is being written, and a reset would leave that file.
    """

    def __init__(self, parts: TierParts, plan: Plan) -> None:
        self.plan = plan
        self.blocks: dict[bytes, Block] = {}
        self.used = 0
        self.state: SinkState = "opening"
        self.generation = 1
        self.changed = Condition()
        self._tasks = parts.tasks
        self._stats = parts.stats
        self._thread = parts.runtime.thread_pool("scan", 1)
        self._turn = Semaphore()
        parts.tasks.keep_running(self._keep_scanning)

    def in_turn(self, task: Task[T]) -> Future[T]:
        """Run a task that changes the folder, once those before it have ended."""

        def run() -> Task[T]:
            yield from self._turn.acquire()
            try:
                return (yield from task)
            finally:
                self._turn.release()

        return self._tasks.submit(run())

    def scan(
        self, is_unwanted: Callable[[BlockFile], bool] = lambda file: False, room: int = 0
    ) -> Task[int]:
        """Remove the unwanted files, leave `room` bytes free, and learn what is left.

        Run it in its turn. It gives the number of unwanted files, or raises `OSError`.
        """
        outcome = self._thread.submit(partial(_scan, self.plan, is_unwanted, room))
        yield Wait([outcome])
        try:
            scan: Scan = outcome.result()
        except OSError as error:
            self.set_aside(f"the folder could not be scanned: {error}")
            raise
        self.blocks = scan.blocks
        self.used = scan.used
        self._stats.count("folder_scans")
        self._stats.count("evicted_blocks", "folder", scan.evicted // self.plan.ranks)
        return scan.removed

    def set_aside(self, reason: str) -> None:
        """Neither read nor write until the next regular scan succeeds."""
        self._stats.fault("folder", reason)
        if self.state != "off":
            self._enter("aside")

    def turn_off(self) -> None:
        """Neither read nor write until a restart. Purges and the age limit still apply."""
        self._enter("off")

    def _enter(self, state: SinkState) -> None:
        self.state = state
        self.changed.notify()

    def _keep_scanning(self) -> Task[None]:
        """Regular scans find what other engines have written, and what commands have removed."""
        while self.state != "off":
            scanned = self.in_turn(self.scan())
            yield Wait([scanned])
            if scanned.exception() is None and self.state in ("opening", "aside"):
                # A new generation makes the manager offer all that the folder has missed.
                self.generation += 1
                self._enter("ready")
            yield Wait(seconds=_SECONDS_BETWEEN_SCANS)


def _scan(plan: Plan, is_unwanted: Callable[[BlockFile], bool], room: int) -> Scan:
    """This runs on the catalog's thread, without the lock."""
    files = list_files(plan.root)
    unwanted = [file for file in files if is_unwanted(file)]
    wanted = [file for file in files if not is_unwanted(file)]
    evicted = set(surplus(wanted, plan.size - room))
    remove_files([*unwanted, *evicted])
    left = [file for file in wanted if file not in evicted]
    own = [file for file in left if file.fingerprint == plan.fingerprint and not file.is_draft]
    ranks_of = Counter(file.block for file in own)
    # Two engines can each write a block. In this order the younger copy wins.
    whole = sorted(block for block, ranks in ranks_of.items() if ranks == plan.ranks)
    blocks = {block.key: block for block in whole}
    return Scan(len(unwanted), len(evicted), total_size(left), blocks)
