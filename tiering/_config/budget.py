"""How `host_size` and `disk_size` divide into slots, with staging and metadata inside them."""

from collections.abc import Sequence
from typing import NamedTuple

from .._disk.format import ENTRY_BYTES, link_bytes
from .._ledger.shape import Shape
from .settings import Settings, SetupError
from .sizes import format_size

LANES_PER_DRIVE, _MOST_LANES = 8, 32
LANE_BYTES = 4 << 20
PIECE_BYTES = 64 << 20
FETCH_LANES, _FETCH_BYTES = 4, 16 << 20
_LEAST_SLOTS = 2
# A folder, its marker, the last part-used page of two files and the filesystem's own maps.
_FOLDER_BYTES = 28 << 10
_FILESYSTEM_SHARE = 0.002


class HostBudget(NamedTuple):
    slots: int
    lanes: int  # Disk reads that each worker can have under way, each with its own staging buffers.
    lane_buffers: int
    staging: int  # Buffers of all workers that share an arena. They come first in it.
    fetch_lanes: int = (
        0  # The same for blocks from peers. Their buffers are the last of the staging.
    )
    fetch_buffers: int = 0
    piece_blocks: int = 1  # The most blocks in one copy between the device and the arena.

    def buffer(self, slot: int) -> int:
        return self.staging + slot - 1


class DiskBudget(NamedTuple):
    """All of it is for one drive."""

    size: int
    slots: int
    links: int
    slot_cost: int
    fixed_cost: int

    def left_over(self, slots: int) -> int:
        return self.size - self.fixed_cost - slots * self.slot_cost


def divide_host(settings: Settings, slot_bytes: Sequence[int], sharers: int = 1) -> HostBudget:
    """`slot_bytes` has one figure for each arena, and up to `sharers` workers use an arena."""
    if not settings.host_size:
        return HostBudget(0, 0, 0, 0)
    buffers = settings.host_size // sum(slot_bytes)
    lanes = lane_buffers = 0
    if settings.reads_disk:
        share = max(buffers // 4 // sharers, 1)
        lanes = min(share, LANES_PER_DRIVE * len(settings.disk_path), _MOST_LANES)
        lane_buffers = max(min(share // lanes, LANE_BYTES // max(slot_bytes)), 1)
    fetch_lanes = fetch_buffers = 0
    if settings.pool:
        share = max(buffers // 8 // sharers, 1)
        fetch_lanes = min(share, FETCH_LANES)
        fetch_buffers = max(min(share // fetch_lanes, _FETCH_BYTES // max(slot_bytes)), 1)
    staging = (lanes * lane_buffers + fetch_lanes * fetch_buffers) * sharers
    if buffers < staging + _LEAST_SLOTS:
        raise _too_small(
            "host_size", settings.host_size, (staging + _LEAST_SLOTS) * sum(slot_bytes)
        )
    piece_blocks = blocks_in_a_piece(max(slot_bytes), buffers)
    return HostBudget(
        buffers - staging, lanes, lane_buffers, staging, fetch_lanes, fetch_buffers, piece_blocks
    )


def blocks_in_a_piece(buffer_bytes: int, buffers: int) -> int:
    return min(max(PIECE_BYTES // buffer_bytes, 1), buffers)


def divide_disk(settings: Settings, slot_bytes: Sequence[int], shape: Shape) -> DiskBudget:
    drives, link = len(settings.disk_path), link_bytes(shape.width)
    size = (settings.disk_size or 0) // drives
    slot_cost = int(sum(slot + ENTRY_BYTES for slot in slot_bytes) * (1 + _FILESYSTEM_SHARE))
    # Window and recurrent groups hold few blocks of a chain, but all its links must be kept.
    links_a_slot = min(max(slot_cost // 50 // link, 8), 256) if shape.sparse else 1.25
    overhead, cost = _FOLDER_BYTES * (len(slot_bytes) + 1), slot_cost + links_a_slot * link
    slots = int((size - overhead) // cost)
    if settings.writes_disk and slots < _LEAST_SLOTS:
        raise _too_small("disk_size", size * drives, (overhead + _LEAST_SLOTS * cost) * drives)
    links = int(slots * links_a_slot)
    return DiskBudget(size, slots, links, slot_cost, overhead + links * link)


def _too_small(key: str, size: int, least: float) -> SetupError:
    return SetupError(
        f"kvtier: {key}={format_size(size)} cannot hold {_LEAST_SLOTS} blocks of this model:"
        f" give it at least {format_size(least * 1.01)}"
    )
