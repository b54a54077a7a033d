"""An engine's share of a pool, put together."""

import hashlib
from typing import TYPE_CHECKING

from .._stats import log
from .lender import Lender
from .listing import Listing
from .membership import Membership
from .peers import Peers

if TYPE_CHECKING:
    from .._cache import Cache

_PROTOCOL = 1


class PeerPool:
    def __init__(self, cache: "Cache") -> None:
        """The caller holds the lock."""
        assert cache.flushers is not None
        ledger, clerk, workers = cache.ledger, cache.clerk, cache.workers
        terms = f"{_PROTOCOL} {cache.engine.identity.fingerprint} {cache.settings.pool}"
        realm = hashlib.sha256(terms.encode()).hexdigest()[:24]
        disk = cache.disk if cache.settings.reads_disk else None
        listing = Listing(ledger, cache.served_tiers)
        self.lender = Lender(ledger, clerk, workers, cache.offloader, disk)
        self.membership = Membership(realm, listing, clerk, workers, cache.flushers)
        self.peers = Peers(ledger, clerk, cache.lookups, self.membership)

    def leave(self) -> None:
        """For good: the weights may no longer be those of the fingerprint, and peers would hand
        back the very blocks that this engine was told to forget."""
        if not self.membership.left:
            log.warning("kvtier: the cache was dropped, so the pool is off until a restart")
        self.lender.close()
        self.membership.leave()
