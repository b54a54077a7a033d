"""Waits until the sinks have all that is cached."""

from collections.abc import Sequence

from .._config.settings import SetupError
from .._runtime.tasks import Task, Wait
from .chores import Chores
from .core import Core
from .write_behind import WriteBehind

_LOSSES = ("not_flushed", "disk_refused", "too_long", "untracked")


class Drain:
    """The manager owns it, and runs its methods as tasks."""

    def __init__(self, core: Core, chores: Chores, writers: Sequence[WriteBehind]) -> None:
        self._core, self._chores, self._writers = core, chores, writers
        self._losses = 0

    def flush(self, seconds: float) -> Task[bool]:
        """False also if any block has been lost on its way since the last call."""
        if not self._writers:
            raise SetupError("kvtier: there is no disk tier to write to: set disk_path")
        if not (yield from self._write_all(seconds, is_patient=True)):
            return False
        before, self._losses = self._losses, self._lost()
        return self._losses == before and all(w.sink.state == "ready" for w in self._writers)

    def run(self, seconds: float, is_patient: bool = True) -> Task[str | None]:
        """Gives what is left unwritten, and why. A block that a full tier refuses is no problem.

        Unless it is patient, it gives up on a sink that is set aside or has used up its limit.
        """
        yield from self._write_all(seconds, is_patient)
        for writer in self._writers:
            left = f"{len(writer.backlog) + writer.writing} blocks are not written"
            if writer.sink.state != "ready":
                return f"{left}, as the disk tier is {writer.sink.state}"
            if not writer.idle:
                why = "disk_write_limit is used up" if writer.is_held_back else "the time is up"
                return f"{left}, as {why}"
        return None

    def _write_all(self, seconds: float, is_patient: bool) -> Task[bool]:
        """False if the time ran out."""
        self._chores.finish()
        deadline, hopeless = (
            self._core.now() + seconds,
            ("off",) if is_patient else ("off", "aside"),
        )

        def is_busy(writer: WriteBehind) -> bool:
            gives_up = writer.is_held_back and not writer.writing and not is_patient
            return not (writer.idle or writer.sink.state in hopeless or gives_up)

        while any(map(is_busy, self._writers)):
            if self._core.now() >= deadline:
                return False
            yield Wait(seconds=0.005)
        for writer in self._writers:
            if is_patient or writer.sink.state == "ready":
                yield from writer.sink.sync(seconds)
        return True

    def _lost(self) -> int:
        return sum(self._core.stats.totals[f"dropped_blocks:{reason}"] for reason in _LOSSES)
