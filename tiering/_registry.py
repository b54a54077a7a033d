"""The list of tiers, and what follows from it. docs/architecture.md says how to add one."""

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
    """Raises `SetupError`."""
    return parse(given, TIERS)


def metric_series() -> dict[str, Series]:
    """Every metric, by its name without the prefix."""
    return all_series(kind.metrics for kind in TIERS)


def stored_at(addresses: Sequence[str], key_files: Sequence[Path] = ()) -> list[StoredData]:
    """Each tier's data at these paths and URLs. Raises `ValueError` if no tier takes one."""
    left = list(dict.fromkeys(addresses))
    found = []
    # The last tier chooses first, so that a new one can take a kind of URL from an older one.
    for kind in reversed(TIERS):
        data = kind.stored_at(left, key_files)
        if data is not None:
            found.append(data)
            left = [address for address in left if address not in data.addresses]
    if left:
        raise ValueError(f"no tier stores anything at {left[0]}")
    return found[::-1]
