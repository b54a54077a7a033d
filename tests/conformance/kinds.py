"""The tiers under test, and what follows from each one's spec."""

import contextlib
from pathlib import Path

from examples.folder_tier.spec import FolderSpec
from kvtier.events._groups import Group
from kvtier.tiering._ledger.shape import Shape
from kvtier.tiering._registry import TIERS, parse_settings

BLOCK_TOKENS = 16
BLOCK_BYTES = 4096
ROOMY = 2000 * BLOCK_BYTES

KINDS = list(TIERS)
# A copy of the example that has been registered is tested in its place.
if FolderSpec.switch not in (kind.switch for kind in TIERS):
    KINDS.append(FolderSpec)


@contextlib.contextmanager
def registered(*kinds):
    """Add these tiers to the registry for a while. One with the same switch makes way."""
    before = list(TIERS)
    for kind in kinds:
        if kind not in TIERS:
            TIERS[:] = [*(each for each in TIERS if each.switch != kind.switch), kind]
    try:
        yield
    finally:
        TIERS[:] = before


def _settings_of(kind, size):
    with registered(kind):
        return parse_settings(kind.trial_settings(Path("/trial"), size))


def refuses_scripts(kind):
    return _settings_of(kind, ROOMY).of(kind).refusal_for_scripts() is not None


def capacity_of(kind, size=ROOMY):
    """How many blocks the tier says that it stores in so many bytes, or None if it stores none."""
    settings = _settings_of(kind, size)
    shape = Shape([Group("full", BLOCK_TOKENS)], BLOCK_TOKENS)
    return settings.of(kind).capacity(shape, [BLOCK_BYTES], settings.common, 1000)


STORING = [kind for kind in KINDS if capacity_of(kind) is not None]
LENDING = [kind for kind in KINDS if kind not in STORING]
