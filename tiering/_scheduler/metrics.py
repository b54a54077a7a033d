"""Every metric, and the present level of those that are gauges. Labels are fixed words.

The label values here are exported from the start. A tier's own appear once it has used them.
"""

from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple, get_args

from .._interfaces import SinkState
from .._runtime.messages import CopyPath
from .._runtime.stats import Drop, Fault, Miss, Report, Route
from .core import Core, Tier
from .write_behind import WriteBehind

PREFIX = "vllm:kvtier_"


class Series(NamedTuple):
    kind: Literal["counter", "gauge", "histogram"]
    help: str
    label: str = ""
    values: tuple[str, ...] = ("",)


_TIERS = ("gpu", "cpu", "disk")
_ROUTES = get_args(Route)
_SOURCES = (*_TIERS, "peer", "remote")
_STORED_IN = ("cpu", "disk", "remote")
_QUEUES = ("copying", "to_flush", "flushing", "to_upload", "loading")
_REQUESTS = ("replays", "snapshots", "refused_requests")

SERIES = {
    "lookups": Series("counter", "Requests looked up."),
    "lookup_tokens": Series("counter", "Their prompt tokens: the denominator of hit rates."),
    "hit_tokens": Series("counter", "Tokens that a tier served.", "tier", _SOURCES),
    "hits": Series("counter", "Lookups that a tier served tokens to.", "tier", _SOURCES),
    "misses": Series("counter", "Lookups that got nothing more.", "reason", get_args(Miss)),
    "prefill_seconds_saved": Series("counter", "The time that loaded tokens take to compute."),
    "read_ahead_blocks": Series("counter", "Blocks read ahead.", "outcome", ("used", "wasted")),
    "transfer_bytes": Series("counter", "Bytes moved.", "route", _ROUTES),
    "transfer_seconds": Series(
        "histogram", "From a transfer's start to its end.", "route", _ROUTES
    ),
    "stored_blocks": Series("counter", "Blocks that a tier took in.", "tier", _STORED_IN),
    "erased_blocks": Series("counter", "Stored blocks erased.", "reason", ("purge", "age")),
    "evicted_blocks": Series("counter", "Blocks evicted for room.", "tier", _TIERS),
    "dropped_blocks": Series("counter", "Blocks not stored.", "reason", get_args(Drop)),
    "flushed_blocks": Series("counter", "Blocks written, by rank.", "flusher", ("ray", "thread")),
    "faults": Series("counter", "Faults, each also in the log.", "kind", get_args(Fault)),
    "lent_blocks": Series("counter", "Blocks lent to peers, by rank."),
    "late_lookups": Series("counter", "Lookups that a pool or a bucket did not answer in time."),
    "remote_requests": Series("counter", "Requests to the bucket.", "kind", ("lookup", "write")),
    "remote_collections": Series("counter", "Times that the engine has trimmed the bucket."),
    "event_batches": Series("counter", "Batches of events published."),
    "event_recoveries": Series("counter", "Subscribers' gaps and joins.", "by", _REQUESTS),
    "held_bytes": Series("gauge", "Bytes of the blocks in a tier.", "tier", _TIERS),
    "budget_bytes": Series("gauge", "The most bytes of blocks that a tier holds.", "tier", _TIERS),
    "shared_bytes": Series("gauge", "Bytes of the blocks in other engines' shards."),
    "queued_blocks": Series("gauge", "Blocks on their way.", "queue", _QUEUES),
    "flushers": Series("gauge", "Ranks by who writes for them.", "flusher", ("ray", "thread")),
    "copy_paths": Series("gauge", "Ranks by how they copy blocks.", "path", get_args(CopyPath)),
    "peers": Series("gauge", "Other engines in the pool."),
    "disk_state": Series("gauge", "1 for the disk tier's state.", "state", get_args(SinkState)),
    "remote_state": Series("gauge", "The same for the remote tier.", "state", get_args(SinkState)),
}
# What each gauge reads unless something says otherwise.
_IDLE: dict[str, float] = {
    f"{name}:{value}": int(value == "off")
    for name, series in SERIES.items()
    for value in series.values
    if series.kind == "gauge"
}


def report(
    core: Core,
    tiers: Sequence[Tier],
    writers: Sequence[WriteBehind],
    loading: int,
    events: Mapping[str, int],
) -> Report:
    ledger = core.ledger
    totals = core.stats.totals
    size = core.workers.slot_bytes
    totals["evicted_blocks:cpu"] = ledger.host.evictions
    totals["evicted_blocks:disk"] = ledger.disk.evictions + ledger.idle.evictions
    totals["stored_blocks:cpu"] = ledger.host.commits
    totals["stored_blocks:disk"] = ledger.disk.commits
    if events:
        totals["event_batches:"] = events["batches"]
        for name in _REQUESTS:
            totals[f"event_recoveries:{name}"] = events[name]
    levels = _IDLE | {
        "held_bytes:gpu": core.offloader.device_blocks * size,
        "held_bytes:cpu": ledger.host.slots.used * size,
        "budget_bytes:gpu": core.engine.device_blocks * size,
        "budget_bytes:cpu": ledger.host.slots.limit * size,
        "queued_blocks:copying": len(core.offloader.arriving),
        "queued_blocks:to_flush": sum(writer.waiting for writer in writers),
        "queued_blocks:flushing": sum(writer.writing for writer in writers),
        "queued_blocks:loading": loading,
        **{f"copy_paths:{path}": ranks for path, ranks in core.workers.copy_paths.items()},
    }
    for tier in tiers:
        levels |= tier.levels()
    return core.stats.report(levels)
