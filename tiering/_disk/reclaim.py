"""Makes room by cutting the shards of fingerprints that no running engine has."""

import contextlib
from contextlib import ExitStack
from pathlib import Path

from .._runtime import syscalls
from .folders import Folder, folders
from .turns import BRIEF_SECONDS, turn_at

GRACE_SECONDS = 110.0
"""An idle shard is left alone for this long, since its engine may be starting again."""


class Reclaimer:
    """Reclaims the space of other fingerprints on one drive. A worker's `disk` thread owns it."""

    def __init__(self, root: Path, fingerprint: str) -> None:
        self._root = root
        self._fingerprint = fingerprint
        self._idle_since: dict[str, float] = {}
        self._seen_live: set[str] = set()

    def make_room(self, allowed: int, needed: int, now: float) -> None:
        """Cut idle shards until they take at most `allowed` bytes, and `needed` bytes are free.

        The least recently written go first. If another process keeps its turn at the folder, the
        work is left to the next call.
        """
        others = [each for each in folders(self._root) if each.fingerprint != self._fingerprint]
        if not others:
            return
        with (
            contextlib.suppress(TimeoutError),
            turn_at(self._root, BRIEF_SECONDS),
            ExitStack() as locks,
        ):
            due = self._due(others, now, is_needed=needed > 0)
            idle = [each for each in others if each.fingerprint in due and each.lock_if_idle(locks)]
            over_budget = sum(folder.size() for folder in idle) - allowed
            lacking = needed - syscalls.free_bytes(self._root)
            excess = max(over_budget, lacking)
            for folder in sorted(idle, key=Folder.last_written):
                before = folder.size()
                if 0 < excess < folder.size("data"):
                    folder.cut(excess)
                if excess > before - folder.size():
                    folder.remove()
                excess -= before - folder.size()

    def _due(self, others: list[Folder], now: float, is_needed: bool) -> set[str]:
        """The fingerprints whose shards may be cut now: those with no writer for `GRACE_SECONDS`.

        With `is_needed`, a fingerprint is due at once if this engine has never seen it with a
        writer. Otherwise a change of model would use twice `disk_size` until the grace was over.
        """
        live = {folder.fingerprint for folder in others if folder.has_writer()}
        self._seen_live |= live
        idle = {folder.fingerprint for folder in others} - live
        self._idle_since = {name: self._idle_since.get(name, now) for name in idle}
        due = {name for name, since in self._idle_since.items() if now >= since + GRACE_SECONDS}
        if is_needed:
            due |= idle - self._seen_live
        return due
