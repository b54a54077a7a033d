"""How `host_size` and `disk_size` divide into slots, with staging and metadata inside them."""

from collections.abc import Sequence
from typing import NamedTuple

from ._records import ENTRY_BYTES, link_bytes
from ._settings import Settings, SetupError
from ._shape import Shape
from ._sizes import format_size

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
    lanes: int  # Disk reads that each worker can have under way, each with its own staging rows.
    lane_rows: int
    staging: int  # Rows of all workers that share an arena. They come first in it.
    fetch_lanes: int = 0  # The same for blocks from peers. Their rows are the last of the staging.
    fetch_rows: int = 0
    piece_rows: int = 1  # The most blocks in one copy between the device and the arena.

    def row(self, slot: int) -> int:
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
    rows = settings.host_size // sum(slot_bytes)
    lanes = lane_rows = 0
    if settings.reads_disk:
        share = max(rows // 4 // sharers, 1)
        lanes = min(share, LANES_PER_DRIVE * len(settings.disk_path), _MOST_LANES)
        lane_rows = max(min(share // lanes, LANE_BYTES // max(slot_bytes)), 1)
    fetch_lanes = fetch_rows = 0
    if settings.pool:
        share = max(rows // 8 // sharers, 1)
        fetch_lanes = min(share, FETCH_LANES)
        fetch_rows = max(min(share // fetch_lanes, _FETCH_BYTES // max(slot_bytes)), 1)
    staging = (lanes * lane_rows + fetch_lanes * fetch_rows) * sharers
    if rows < staging + _LEAST_SLOTS:
        raise _too_small(
            "host_size", settings.host_size, (staging + _LEAST_SLOTS) * sum(slot_bytes)
        )
    piece_rows = rows_in_a_piece(max(slot_bytes), rows)
    return HostBudget(
        rows - staging, lanes, lane_rows, staging, fetch_lanes, fetch_rows, piece_rows
    )


def rows_in_a_piece(row_bytes: int, arena_rows: int) -> int:
    return min(max(PIECE_BYTES // row_bytes, 1), arena_rows)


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
