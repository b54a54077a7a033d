"""Puts together an engine's boards, its purges and its limits on age."""

import os
import socket
from collections.abc import Sequence

from .._board.following import Follower
from .._board.notes import Purge
from .._runtime.rpc import as_utf8
from .._runtime.waiting import Deadline, Task
from .ageing import Ageing
from .eraser import Eraser
from .memory_eraser import MemoryEraser
from .purges import Purges
from .tier import Tier, TierParts

_LONGEST_MODEL_NAME = 80


class Erasures:
    """Connects the engine's boards to `Purges` and `Ageing`. The manager's lock guards it."""

    def __init__(
        self, parts: TierParts, memory: MemoryEraser, tiers: Sequence[Tier], max_age: float | None
    ) -> None:
        model = parts.engine.identity.model[:_LONGEST_MODEL_NAME]
        self.engine_name = as_utf8(f"engine {os.getpid()} on {socket.gethostname()} ({model})")
        self.followers = [
            Follower(board, self.engine_name, parts.runtime, parts.tasks, parts.stats)
            for tier in tiers
            for board in tier.boards()
        ]
        self.eraser = Eraser(parts.ledger, memory, tiers)
        self.purges = Purges(
            parts.runtime,
            parts.tasks,
            parts.ledger.origins,
            self.eraser,
            self.followers,
            self.engine_name,
        )
        self.ageing = Ageing(
            parts.tasks,
            parts.stats,
            parts.engine.identity.fingerprint,
            self.eraser,
            self.followers,
            max_age,
        )
        self._tasks = parts.tasks

    def join(self) -> None:
        """Begin to follow the boards. The engine's control socket must be open already."""
        for follower in self.followers:
            follower.start(self._hear)

    @property
    def has_caught_up(self) -> bool:
        """Whether each board has been tried, and the purges that were found there are over."""
        if not all(follower.has_begun.done() for follower in self.followers):
            return False
        return not self.purges.running and not self.ageing.is_posting

    @property
    def overdue_seconds(self) -> float:
        return max(self.purges.overdue_seconds, self.ageing.overdue_seconds)

    def leave(self, deadline: Deadline) -> Task[None]:
        """The engine is about to end, so no purge need wait for it."""
        yield from self._tasks.gather(follower.leave(deadline) for follower in self.followers)

    def _hear(self, follower: Follower, purges: list[Purge], is_first_look: bool) -> None:
        self.purges.hear(follower, purges, is_first_look)
        self.ageing.hear()
