"""How `host_size` divides into slots, with each source's staging inside it."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from .._runtime.messages import HostBudget, LaneBudget
from .settings import SetupError
from .sizes import format_size

PIECE_BYTES = 64 << 20
LEAST_SLOTS = 2


class Staging(NamedTuple):
    """What a source asks for. Each lane is a thread, with buffers that it reads into."""

    lanes: int
    lane_bytes: int
    divisor: int  # All its lanes together get at most the arena divided by this.
    lane_blocks: int | None = None  # The most that a lane needs, if the source has such a limit.


def divide_host(
    size: int, slot_bytes: Sequence[int], wanted: Mapping[str, Staging], sharers: int = 1
) -> HostBudget:
    """Divide `host_size` into staging and slots. Raises `SetupError` if it is too small.

    `slot_bytes` has one figure for each arena, and up to `sharers` workers use an arena.
    """
    if not size:
        return HostBudget(0, 0, {})
    buffers = size // sum(slot_bytes)
    staging = 0
    lanes = {}
    for name, want in wanted.items():
        share = max(buffers // want.divisor // sharers, 1)
        count = min(share, want.lanes)
        each = max(min(share // count, want.lane_bytes // max(slot_bytes)), 1)
        each = min(each, want.lane_blocks or each)
        lanes[name] = LaneBudget(staging, count, each)
        staging += count * each * sharers
    if buffers < staging + LEAST_SLOTS:
        raise too_small("host_size", size, (staging + LEAST_SLOTS) * sum(slot_bytes))
    return HostBudget(
        buffers - staging, staging, lanes, blocks_in_a_piece(max(slot_bytes), buffers)
    )


def blocks_in_a_piece(buffer_bytes: int, arena_buffers: int) -> int:
    """The most blocks in one *piece*, the unit in which stores and loads are copied."""
    return min(max(PIECE_BYTES // buffer_bytes, 1), arena_buffers)


def too_small(key: str, size: int, least: float) -> SetupError:
    return SetupError(
        f"kvtier: {key}={format_size(size)} cannot hold {LEAST_SLOTS} blocks of this model:"
        f" give it at least {format_size(least * 1.01)}"
    )
