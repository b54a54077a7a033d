"""Follow what vLLM engines hold in their KV caches, and route requests by it."""

from ._endpoints import check_endpoint, rank_endpoint
from ._groups import Group
from ._publisher import Publisher
from ._types import Cleared, Created, Event, Removed, Stored, Tier, Updated

__all__ = [
    "Cleared",
    "Created",
    "Event",
    "Group",
    "Publisher",
    "Removed",
    "Stored",
    "Tier",
    "Updated",
    "check_endpoint",
    "rank_endpoint",
]
