"""The tenants that have had a write which the server never answered, and may still carry out."""

from collections.abc import Callable, Iterable

LANDING_SECONDS = 900.0
"""A write is taken to land within this time or never. S3 refuses a signature that is older."""


class LateWrites:
    """Until when each tenant's unanswered writes may land. The manager's lock guards it."""

    def __init__(self, now: Callable[[], float]) -> None:
        self._now = now
        self._until: dict[int, float] = {}  # By tenant. The one that ends first comes first.

    def add(self, tenant: int) -> None:
        self._until.pop(tenant, None)
        self._until[tenant] = self._now() + LANDING_SECONDS
        while self._until[oldest := next(iter(self._until))] < self._now():
            del self._until[oldest]

    def seconds_left(self, tenants: Iterable[int]) -> float:
        """For how much longer a write of any of these tenants could land."""
        until = max((self._until.get(tenant, 0.0) for tenant in tenants), default=0.0)
        return max(until - self._now(), 0.0)
