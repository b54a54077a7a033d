"""The peers' half in the scheduler's process: a source, and a server that lends to the others."""

import hashlib
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from .._disk.tier import DiskTier
from .._runtime.runtime import Runtime
from .._runtime.stats import log
from .._scheduler.core import Core, Tier
from .membership import Actors, Membership
from .reader import STAGING
from .server import PeerServer
from .source import PeerSource

_PROTOCOL = 2


class PeerTier(Tier):
    """An engine's part in a pool. The manager owns it, and calls it with the lock held."""

    name = "peer"
    staging = STAGING

    def __init__(self, actors: Actors, disk: DiskTier | None) -> None:
        self._actors = actors
        self._disk = disk

    def open(self, core: Core, runtime: Runtime) -> None:
        self._actors.start(core, runtime)
        terms = f"{_PROTOCOL} {core.engine.identity.fingerprint} {core.settings.pool}"
        pool_id = hashlib.sha256(terms.encode()).hexdigest()[:24]
        self.server = PeerServer(core, self._disk.files if self._disk else None)
        self.membership = Membership(core, pool_id, self._actors)
        self.source = PeerSource(core, self.membership)
        self._submit = core.tasks.submit

    def handlers(self) -> dict[str, Callable[..., Any]]:
        return {
            "lend": lambda keys: self._submit(self.server.lend(keys)),
            "give_back": self.server.give_back,
        }

    def drop(self, erase: bool) -> list[Future[Any]]:
        """It leaves the pool for good. The weights may no longer be those of the fingerprint, and
        peers would hand back the very blocks that this engine was told to forget."""
        if not self.membership.left:
            log.warning("kvtier: the cache was dropped, so the pool is off until a restart")
        self.server.close()
        self.membership.leave()
        return []

    def levels(self) -> dict[str, float]:
        return {"peers:": self.membership.peers}
