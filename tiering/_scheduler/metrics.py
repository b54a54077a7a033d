"""Every metric, and the present level of those that are gauges. Labels are fixed words."""

from typing import Literal, NamedTuple, get_args

from .._disk.tier import State
from .._runtime.stats import Drop, Fault, Miss, Report, Route
from .._worker.streams import CopyPath
from .manager import Cache

PREFIX = "vllm:kvtier_"


class Series(NamedTuple):
    kind: Literal["counter", "gauge", "histogram"]
    help: str
    label: str = ""
    values: tuple[str, ...] = ("",)


_TIERS, _ROUTES = ("gpu", "cpu", "disk"), get_args(Route)
_SOURCES = (*_TIERS, "peer")
_QUEUES = ("copying", "to_flush", "flushing", "loading")
_REQUESTS = ("replays", "snapshots", "refused_requests")

SERIES = {
    "lookups": Series("counter", "Requests looked up."),
    "lookup_tokens": Series("counter", "Their prompt tokens: the denominator of hit rates."),
    "hit_tokens": Series("counter", "Tokens that a tier served.", "tier", _SOURCES),
    "hits": Series("counter", "Lookups that a tier served tokens to.", "tier", _SOURCES),
    "misses": Series("counter", "Lookups that got nothing more.", "reason", get_args(Miss)),
    "transfer_bytes": Series("counter", "Bytes moved.", "route", _ROUTES),
    "transfer_seconds": Series("histogram", "From a transfer's plan to its end.", "route", _ROUTES),
    "evicted_blocks": Series("counter", "Blocks evicted for room.", "tier", _TIERS),
    "dropped_blocks": Series("counter", "Blocks not stored.", "reason", get_args(Drop)),
    "flushed_blocks": Series("counter", "Blocks written, by rank.", "flusher", ("ray", "thread")),
    "faults": Series("counter", "Faults, each also in the log.", "kind", get_args(Fault)),
    "lent_blocks": Series("counter", "Blocks lent to peers, by rank."),
    "late_lookups": Series("counter", "Lookups that the pool's directory did not answer in time."),
    "event_batches": Series("counter", "Batches of events published."),
    "event_recoveries": Series("counter", "Subscribers' gaps and joins.", "by", _REQUESTS),
    "held_bytes": Series("gauge", "Bytes of the blocks in a tier.", "tier", _TIERS),
    "budget_bytes": Series("gauge", "The most bytes of blocks that a tier holds.", "tier", _TIERS),
    "queued_blocks": Series("gauge", "Blocks on their way.", "queue", _QUEUES),
    "flushers": Series("gauge", "Ranks by who writes for them.", "flusher", ("ray", "thread")),
    "copy_paths": Series("gauge", "Ranks by how they copy blocks.", "path", get_args(CopyPath)),
    "peers": Series("gauge", "Other engines in the pool."),
    "disk_state": Series("gauge", "1 for the disk tier's state.", "state", get_args(State)),
}


def report(cache: Cache, loading_blocks: int = 0) -> Report:
    """What has happened since the last report. The caller holds the lock."""
    ledger, writer, size = cache.ledger, cache.writer, cache.workers.slot_bytes
    totals = cache.tasks.stats.totals
    totals["evicted_blocks:cpu"] = ledger.host.evictions
    totals["evicted_blocks:disk"] = ledger.disk.evictions
    if cache.publisher:
        counts = cache.publisher.counts()
        totals["event_batches:"] = counts["batches"]
        for name in _REQUESTS:
            totals[f"event_recoveries:{name}"] = counts[name]
    actors = cache.flushers.actors if cache.flushers else 0
    state = cache.disk.state if cache.disk else "off"
    disk_slots = cache.disk.capacity if cache.disk and writer else ledger.disk.slots.used
    levels: dict[str, float] = {
        "held_bytes:gpu": cache.offloader.device_blocks * size,
        "held_bytes:cpu": ledger.host.slots.used * size,
        "held_bytes:disk": ledger.disk.slots.used * size,
        "budget_bytes:gpu": cache.engine.device_blocks * size,
        "budget_bytes:cpu": ledger.host.slots.limit * size,
        "budget_bytes:disk": disk_slots * size,
        "queued_blocks:copying": len(cache.offloader.arriving),
        "queued_blocks:to_flush": len(writer.backlog) if writer else 0,
        "queued_blocks:flushing": writer.writing if writer else 0,
        "queued_blocks:loading": loading_blocks,
        "peers:": cache.pool.membership.peers if cache.pool else 0,
        "flushers:ray": actors,
        "flushers:thread": len(cache.workers.leaders) - actors if writer else 0,
        **{f"disk_state:{name}": name == state for name in get_args(State)},
        **{f"copy_paths:{path}": cache.workers.copy_paths[path] for path in get_args(CopyPath)},
    }
    return cache.tasks.stats.report(levels)
