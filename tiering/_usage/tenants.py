"""Counts by tenant, for `kvtier tenants`. Metrics never have these."""

from collections import Counter, OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass, field

MOST_TENANTS = 10_000
DIGEST_DIGITS = 12


@dataclass(slots=True)
class TenantCounts:
    """What one tenant has done and has. The dictionaries are by tier."""

    requests: int = 0
    prompt_tokens: int = 0
    hit_tokens: Counter[str] = field(default_factory=Counter)
    evicted_blocks: Counter[str] = field(default_factory=Counter)


class Tenants:
    """The counts of the tenants that were active last. The manager's lock guards it."""

    def __init__(self) -> None:
        self.counts: OrderedDict[int, TenantCounts] = OrderedDict()

    def of(self, tenant: int) -> TenantCounts:
        counts = self.counts.get(tenant)
        if counts:
            self.counts.move_to_end(tenant)
            return counts
        if len(self.counts) >= MOST_TENANTS:
            self.counts.popitem(last=False)
        counts = self.counts[tenant] = TenantCounts()
        return counts

    def forget(self, tenants: Iterable[int]) -> None:
        for tenant in tenants:
            self.counts.pop(tenant, None)


def digest_of(tenant: int) -> str | None:
    """The first hex digits of the salt's SHA-256, as events have it. None stands for no salt."""
    return f"{tenant << 1:016x}"[:DIGEST_DIGITS] if tenant else None
