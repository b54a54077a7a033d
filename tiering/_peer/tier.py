"""An engine's share of a pool, put together."""

import hashlib
from typing import TYPE_CHECKING

from .._runtime.stats import log
from .listing import Listing
from .membership import Membership
from .server import PeerServer
from .source import Peers

if TYPE_CHECKING:
    from .._scheduler.manager import Cache

_PROTOCOL = 1


class PeerPool:
    def __init__(self, cache: "Cache") -> None:
        """The caller holds the lock."""
        assert cache.flushers is not None
        ledger, tasks, workers = cache.ledger, cache.tasks, cache.workers
        terms = f"{_PROTOCOL} {cache.engine.identity.fingerprint} {cache.settings.pool}"
        realm = hashlib.sha256(terms.encode()).hexdigest()[:24]
        disk = cache.disk if cache.settings.reads_disk else None
        listing = Listing(ledger, cache.served_tiers)
        self.server = PeerServer(ledger, tasks, workers, cache.offloader, disk)
        self.membership = Membership(realm, listing, tasks, workers, cache.flushers)
        self.peers = Peers(ledger, tasks, cache.lookups, self.membership)

    def leave(self) -> None:
        """For good: the weights may no longer be those of the fingerprint, and peers would hand
        back the very blocks that this engine was told to forget."""
        if not self.membership.left:
            log.warning("kvtier: the cache was dropped, so the pool is off until a restart")
        self.server.close()
        self.membership.leave()
