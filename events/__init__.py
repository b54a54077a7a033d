"""Follow what vLLM engines hold in their KV caches, and route requests by it."""

from ._groups import Group
from ._index import PrefixIndex
from ._messages import Fault, Message, Recovering, Silent, Stopping, Synced
from ._pool import EnginePool, Lease, PoolClosedError
from ._prompt import Media
from ._scoring import Match
from ._subscriber import AsyncSubscriber, Subscriber
from ._types import Cleared, Created, Event, Removed, Stored, Tier, Updated

__all__ = [
    "AsyncSubscriber",
    "Cleared",
    "Created",
    "EnginePool",
    "Event",
    "Fault",
    "Group",
    "Lease",
    "Match",
    "Media",
    "Message",
    "PoolClosedError",
    "PrefixIndex",
    "Recovering",
    "Removed",
    "Silent",
    "Stopping",
    "Stored",
    "Subscriber",
    "Synced",
    "Tier",
    "Updated",
]
