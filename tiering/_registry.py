"""The list of tiers, and what follows from it. docs/adding-a-tier.md says how to add one."""

from collections.abc import Sequence
from pathlib import Path

from ._contract.settings import Settings, parse
from ._contract.spec import TierSpec
from ._contract.stored import StoredData
from ._disk.spec import DiskSpec
from ._peer.spec import PeerSpec
from ._remote.spec import RemoteSpec
from ._scheduler.metrics import Series, all_series

# The tiers below host memory, the fastest first.
TIERS: list[type[TierSpec]] = [DiskSpec, PeerSpec, RemoteSpec]


def parse_settings(given: object) -> Settings:
    """Validate a cache's settings, with those of every registered tier. Raises `SetupError`."""
    return parse(given, TIERS)


def metric_series() -> dict[str, Series]:
    """Every metric, by its name without the prefix."""
    return all_series(kind.metrics for kind in TIERS)


def tier_switches() -> list[str]:
    """The settings that turn the tiers on."""
    return [kind.switch for kind in TIERS]


def stored_at(addresses: Sequence[str], key_files: Sequence[Path] = ()) -> list[StoredData]:
    """Each tier's data at these paths and URLs. Raises `ValueError` if no tier takes one."""
    left = list(dict.fromkeys(addresses))
    found: dict[type[TierSpec], StoredData] = {}

    def offer(kind: type[TierSpec]) -> None:
        data = kind.stored_at(list(left), key_files)
        if data is not None:
            found[kind] = data
            left[:] = [address for address in left if address not in data.addresses]

    # A tier may refuse an address that is another's, as the bucket does a URL of an unknown kind.
    # So a refusal counts only if the tier repeats it when the others have taken theirs.
    refusing = []
    for kind in reversed(TIERS):
        try:
            offer(kind)
        except ValueError:
            refusing.append(kind)
    for kind in refusing:
        offer(kind)
    if left:
        raise ValueError(f"no tier stores anything at {left[0]}")
    return [found[kind] for kind in TIERS if kind in found]
