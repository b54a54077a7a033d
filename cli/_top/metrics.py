"""Turns engines' metrics into fill, hit rates, transfer rates and faults."""

import time
from collections import Counter, deque
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPException
from typing import Any, NamedTuple
from urllib.error import HTTPError
from urllib.parse import urlsplit

from .._prometheus import read_samples

_PREFIX = "vllm:kvtier_"
STATE_SUFFIX = "_state"  # A tier that can be set aside has a series with its name and this.
_TIMEOUT_SECONDS = 5.0
_RECENT_SECONDS = 30.0
_MOST_THREADS = 32
# For each tier that can refuse a block: the label under which it counts those as dropped.
_REFUSALS = {"cpu": "host_refused", "disk": "disk_refused"}
# Some or all releases have no series for these tiers' fill or evictions, so a missing one is 0.
_TIERS_WITHOUT_FILL = ("peer", "remote")
# The series that are passed on as they are, with a count for each label.
_BY_LABEL = ("copy_paths", "flushers", "queued_blocks", "misses", "dropped_blocks", "faults")

# One engine, as `--json` prints it. A figure is None if the server lacks its series.
Figures = dict[str, Any]


class Snapshot(NamedTuple):
    """One engine's series at one moment."""

    at: float
    model: str
    series: dict[str, dict[str, float]]  # By name, then by the value of kvtier's own label.

    def get(self, name: str, label: str = "") -> float | None:
        return self.series.get(name, {}).get(label)

    def get_int(self, name: str, label: str = "") -> int | None:
        value = self.get(name, label)
        if value is not None:
            return int(value)
        return 0 if label in _TIERS_WITHOUT_FILL else None

    def nonzero(self, name: str) -> dict[str, int] | None:
        """The counts of a series by label, less those that are 0. None if there is no series."""
        values = self.series.get(name)
        if not values:
            return None
        return {label: int(value) for label, value in values.items() if value}

    def state(self, name: str) -> str | None:
        """The label that is set, in a series that has one label for each state."""
        labels = list(self.nonzero(name) or ())
        return labels[0] if labels else None


class _Period(NamedTuple):
    """The time between two snapshots of one engine."""

    then: Snapshot
    now: Snapshot

    @property
    def seconds(self) -> float:
        return self.now.at - self.then.at

    def gain(self, name: str, label: str = "") -> float | None:
        """How much a counter has risen, or None if either snapshot lacks it."""
        old = self.then.get(name, label)
        new = self.now.get(name, label)
        if old is None or new is None:
            return None
        return max(new - old, 0.0)


class Watch:
    """Polls servers, and keeps each engine's recent snapshots to compute rates from."""

    def __init__(self, addresses: list[str]) -> None:
        self._urls = list(dict.fromkeys(map(metrics_url, addresses)))
        # By the server's URL and the engine's data-parallel rank.
        self._history: dict[tuple[str, str], deque[Snapshot]] = {}

    def poll(self) -> list[Figures]:
        """An entry for each engine, or one with an `error` for a server that gave none."""
        engines: list[Figures] = []
        with ThreadPoolExecutor(min(len(self._urls), _MOST_THREADS)) as threads:
            for of_server in threads.map(self._poll, self._urls):
                engines += of_server
        return engines

    def _poll(self, url: str) -> list[Figures]:
        try:
            snapshots = _scrape(url)
        except ValueError as error:
            return [{"url": url, "error": str(error)}]
        engines = []
        for engine, now in snapshots.items():
            then = self._remember((url, engine), now)
            figures = _figures(_Period(then, now))
            engines.append({"url": url, "error": None, "engine": engine, **figures})
        return engines

    def _remember(self, key: tuple[str, str], now: Snapshot) -> Snapshot:
        """Add a snapshot to an engine's history, and return the one to measure rates from.

        That is the oldest within `_RECENT_SECONDS`, or else the previous one. At the first poll,
        and after the engine has restarted, it is `now` itself.
        """
        history = self._history.setdefault(key, deque())
        if history:
            lookups_before = history[-1].get("lookups") or 0
            lookups_now = now.get("lookups") or 0
            if lookups_now < lookups_before:  # The engine has restarted.
                history.clear()
        history.append(now)
        while len(history) > 2 and now.at - history[0].at > _RECENT_SECONDS:
            history.popleft()
        return history[0]


def metrics_url(given: str) -> str:
    """The URL of a server's /metrics, from its address, that URL or an OpenAI client's base URL."""
    try:
        parts = urlsplit(given if "://" in given else f"http://{given}")
        valid = parts.scheme in ("http", "https") and parts.port != 0 and not parts.username
    except ValueError:
        valid = False
    if not valid or not parts.hostname or parts.hostname.isdigit():
        raise ValueError(f"{given!r} is not a server's address, such as http://127.0.0.1:8000")
    path = parts.path.rstrip("/").removesuffix("/v1").removesuffix("/metrics")
    return parts._replace(path=f"{path}/metrics").geturl()


def _scrape(url: str) -> dict[str, Snapshot]:
    """A snapshot of each data-parallel rank. Raises `ValueError` with a message for the user."""
    try:
        samples = read_samples(url, _PREFIX, _TIMEOUT_SECONDS)
    except HTTPError as error:
        error.close()
        raise ValueError(f"it answered {error.code} {error.reason:.80}") from None
    except (OSError, HTTPException) as error:
        raise ValueError(f"no answer: {getattr(error, 'reason', error)!s:.120}") from None
    if not samples:
        raise ValueError("no kvtier metrics: it needs the connector, and no --disable-log-stats")
    snapshots: dict[str, Snapshot] = {}
    for name, labels, value, *_ in samples:
        engine = labels.pop("engine", "0")
        model = labels.pop("model_name", "")
        if engine not in snapshots:
            snapshots[engine] = Snapshot(time.monotonic(), model, {})
        short_name = name.removeprefix(_PREFIX).removesuffix("_total")
        own_label = ",".join(labels.values())
        values = snapshots[engine].series.setdefault(short_name, {})
        values[own_label] = value
    return snapshots


def _figures(period: _Period) -> Figures:
    """An engine's totals at the end of a period, and its rates during it."""
    now = period.now
    hits = now.series.get("hit_tokens", {})
    held = now.series.get("held_bytes", {})
    moved = now.series.get("transfer_bytes", {})
    tiers = {tier: _tier_figures(period, tier) for tier in hits | held}
    transfers = {route: _transfer_figures(period, route) for route in moved}
    all_hits = sum(hits.values()) if hits else None
    return {
        "model": now.model,
        "recent_seconds": period.seconds,
        "lookups": now.get_int("lookups"),
        "lookup_tokens": now.get_int("lookup_tokens"),
        "peers": now.get_int("peers"),
        "hit_rate": ratio(all_hits, now.get("lookup_tokens")),
        "prefill_seconds_saved": _seconds_saved(now, hits),
        "computed_tokens": now.nonzero("computed_tokens"),
        "other_sizes": _other_sizes(now),
        "tiers": tiers or None,
        "transfers": transfers or None,
        "disk_state": now.state("disk_state"),
        "remote_state": now.state("remote_state"),
        **{name: now.state(name) for name in now.series if name.endswith(STATE_SUFFIX)},
        "remote_paused": bool(now.get("remote_paused")),
        **{name: now.nonzero(name) for name in _BY_LABEL},
        "recent_faults": _recent_faults(period),
    }


def _other_sizes(now: Snapshot) -> dict[str, dict[str, float]] | None:
    """By tier and by size: what the hit rate would gain, or lose if it is negative."""
    estimates = now.series.get("estimated_hit_tokens")
    if not estimates:
        return None
    tokens = now.get("lookup_tokens")
    gains: dict[str, dict[str, float]] = {}
    for label, hits in estimates.items():
        tier, _, size = label.partition("_")
        if size and tokens and any(estimates.values()) and now.get("budget_bytes", tier):
            gains.setdefault(tier, {})[size] = (hits - estimates.get("present", 0)) / tokens
    return gains


def total_of(engines: list[Figures]) -> Figures:
    """The figures of all engines that answered, weighted by their prompt tokens."""
    counted = [engine for engine in engines if engine.get("lookup_tokens")]
    tokens = sum(engine["lookup_tokens"] for engine in counted)
    hit_rate = 0.0
    computed = Counter[str]()
    gains: dict[str, dict[str, float]] = {}
    for engine in counted:
        weight = engine["lookup_tokens"] / tokens
        hit_rate += weight * (engine["hit_rate"] or 0)
        computed.update(engine["computed_tokens"])
        for tier, by_size in (engine["other_sizes"] or {}).items():
            sums = gains.setdefault(tier, {})
            for size, gain in by_size.items():
                sums[size] = sums.get(size, 0) + weight * gain
    return {
        "engines": sum(not engine["error"] for engine in engines),
        "lookup_tokens": tokens,
        "hit_rate": hit_rate if tokens else None,
        "computed_tokens": dict(computed),
        "other_sizes": gains,
    }


def _seconds_saved(now: Snapshot, hits: dict[str, float]) -> float | None:
    """None if tokens have been loaded, but the engine has yet to measure what computing costs."""
    saved = now.get("prefill_seconds_saved")
    has_loaded = any(tokens for tier, tokens in hits.items() if tier != "gpu")
    return None if has_loaded and not saved else saved


def _tier_figures(period: _Period, tier: str) -> Figures:
    now = period.now
    return {
        "held_bytes": now.get_int("held_bytes", tier),
        "budget_bytes": now.get_int("budget_bytes", tier),
        "hit_tokens": now.get_int("hit_tokens", tier),
        "hit_rate": ratio(now.get("hit_tokens", tier), now.get("lookup_tokens")),
        "recent_hit_rate": ratio(period.gain("hit_tokens", tier), period.gain("lookup_tokens")),
        "evicted_blocks": now.get_int("evicted_blocks", tier),
        "refused_share": _refused_share(period, tier),
    }


def _refused_share(period: _Period, tier: str) -> float | None:
    """The share of the blocks offered to a tier that it refused.

    It is for the period, or for the engine's whole life if the tier was offered none in the period.
    """
    if tier not in _REFUSALS:
        return None
    for read in (period.gain, period.now.get):
        refused = read("dropped_blocks", _REFUSALS[tier])
        stored = read("stored_blocks", tier)
        if refused is None or stored is None:
            continue
        if offered := refused + stored:
            return refused / offered
    return None


def _transfer_figures(period: _Period, route: str) -> Figures:
    seconds = period.gain("transfer_seconds_sum", route)
    transfers = period.gain("transfer_seconds_count", route)
    return {
        "bytes": period.now.get_int("transfer_bytes", route),
        "bytes_per_second": ratio(period.gain("transfer_bytes", route), period.seconds),
        "mean_seconds": ratio(seconds, transfers),
    }


def _recent_faults(period: _Period) -> dict[str, int] | None:
    """The faults of each kind that the period had. None if the server does not report faults."""
    faults = period.now.nonzero("faults")
    if faults is None:
        return None
    recent = {}
    for kind in faults:
        if gain := period.gain("faults", kind):
            recent[kind] = int(gain)
    return recent


def ratio(part: float | None, whole: float | None) -> float | None:
    """`part / whole`, or None if either is unknown or the whole is 0."""
    return part / whole if part is not None and whole else None
