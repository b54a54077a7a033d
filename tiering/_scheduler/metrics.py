"""The metrics that every engine has, and how the tiers' own are added. Labels are fixed words."""

from collections.abc import Iterable, Mapping
from typing import Literal, NamedTuple, get_args

from .._interfaces import SinkState
from .._runtime.messages import CopyPath
from .._runtime.stats import Miss
from .._usage.other_sizes import SIZES
from .._usage.reasons import REASONS

PREFIX = "vllm:kvtier_"


class Series(NamedTuple):
    kind: Literal["counter", "gauge", "histogram"]
    help: str
    label: str = ""
    values: tuple[str, ...] = ("",)  # The label's values, which are all exported from the start.


class TierMetrics(NamedTuple):
    """All that one tier counts."""

    series: Mapping[str, Series]  # Its own metrics, by name.
    labels: Mapping[str, tuple[str, ...]]  # The label values that it adds to common metrics.


def state_series(title: str) -> Series:
    """The gauge for a tier's `SinkState`. It reads "off" unless the tier says otherwise."""
    return Series("gauge", f"1 for the state of {title}.", "state", get_args(SinkState))


_MEMORY = ("gpu", "cpu")
_ROUTES = ("device_to_host", "host_to_device")
_DROPS = ("host_refused", "copy_failed", "not_flushed", "too_short", "untracked")
_FAULTS = (
    "checksum",
    "device_copy",
    "host_memory",
    "flusher",
    "retention",
    "adapter",
    "weights_check",
    "board",
    "erasure",
    "internal",
)
_QUEUES = ("copying", "to_flush", "flushing", "loading")
EVENT_RECOVERIES = ("replays", "snapshots", "refused_requests")

_COMMON = {
    "lookups": Series("counter", "Requests looked up."),
    "lookup_tokens": Series("counter", "Their prompt tokens: the denominator of hit rates."),
    "hit_tokens": Series("counter", "Tokens that a tier served.", "tier", _MEMORY),
    "hits": Series("counter", "Lookups that a tier served tokens to.", "tier", _MEMORY),
    "computed_tokens": Series("counter", "Prompt tokens that did not hit.", "reason", REASONS),
    "estimated_hit_tokens": Series("counter", "Hits with a tier of another size.", "size", SIZES),
    "misses": Series("counter", "Lookups that got nothing more.", "reason", get_args(Miss)),
    "late_lookups": Series("counter", "Lookups that another machine did not answer in time."),
    "prefill_seconds_saved": Series("counter", "The time that loaded tokens take to compute."),
    "read_ahead_blocks": Series("counter", "Blocks read ahead.", "outcome", ("used", "wasted")),
    "read_back_blocks": Series("counter", "Blocks read from one tier to be written to another."),
    "transfer_bytes": Series("counter", "Bytes moved.", "route", _ROUTES),
    "transfer_seconds": Series("histogram", "How long a transfer took.", "route", _ROUTES),
    "stored_blocks": Series("counter", "Blocks that a tier took in.", "tier", ("cpu",)),
    "erased_blocks": Series("counter", "Stored blocks erased.", "reason", ("purge", "age")),
    "evicted_blocks": Series("counter", "Blocks evicted for room.", "tier", _MEMORY),
    "dropped_blocks": Series("counter", "Blocks not stored.", "reason", _DROPS),
    "faults": Series("counter", "Faults, each also in the log.", "kind", _FAULTS),
    "event_batches": Series("counter", "Batches of events published."),
    "event_recoveries": Series("counter", "Subscribers' gaps and joins.", "by", EVENT_RECOVERIES),
    "held_bytes": Series("gauge", "Bytes of the blocks in a tier.", "tier", _MEMORY),
    "budget_bytes": Series("gauge", "The most bytes of blocks that a tier holds.", "tier", _MEMORY),
    "queued_blocks": Series("gauge", "Blocks on their way.", "queue", _QUEUES),
    "erasure_overdue_seconds": Series("gauge", "How late a purge or an age limit is."),
    "copy_paths": Series("gauge", "Ranks by how they copy blocks.", "path", get_args(CopyPath)),
}
# A tier declares the labels of the second of each pair, and the first gets the same ones.
_LABELLED_LIKE = {"hits": "hit_tokens", "transfer_seconds": "transfer_bytes"}


def all_series(tiers: Iterable[TierMetrics]) -> dict[str, Series]:
    series = dict(_COMMON)
    for tier in tiers:
        series |= tier.series
        for name, values in tier.labels.items():
            series[name] = series[name]._replace(values=series[name].values + values)
    for name, like in _LABELLED_LIKE.items():
        series[name] = series[name]._replace(values=series[like].values)
    return series


def idle_levels(series: Mapping[str, Series]) -> dict[str, float]:
    """What each gauge reads unless something says otherwise: 0, and 1 for the state "off"."""
    levels: dict[str, float] = {}
    for name, gauge in series.items():
        if gauge.kind == "gauge":
            for value in gauge.values:
                levels[f"{name}:{value}"] = 1 if value == "off" else 0
    return levels
