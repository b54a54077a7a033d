"""Turns engines' metrics into fill, hit rates, transfer rates and faults."""

import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPException
from typing import Any, NamedTuple
from urllib.error import HTTPError
from urllib.parse import urlsplit

from .._prometheus import read_samples

_PREFIX = "vllm:kvtier_"
_TIMEOUT_SECONDS = 5.0
_RECENT_SECONDS = 30.0
_REFUSALS = {"cpu": "host_refused", "disk": "disk_refused"}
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


class Watch:
    """Polls servers, and keeps each engine's recent snapshots to compute rates from."""

    def __init__(self, addresses: list[str]) -> None:
        self._urls = list(dict.fromkeys(map(metrics_url, addresses)))
        self._history: dict[tuple[str, str], deque[Snapshot]] = {}

    def poll(self) -> list[Figures]:
        """An entry for each engine, or one with an `error` for a server that gave none."""
        with ThreadPoolExecutor(min(len(self._urls), 32)) as threads:
            return [entry for entries in threads.map(self._poll, self._urls) for entry in entries]

    def _poll(self, url: str) -> list[Figures]:
        try:
            snapshots = _scrape(url)
        except ValueError as error:
            return [{"url": url, "error": str(error)}]
        return [
            {"url": url, "error": None, "engine": engine}
            | _figures(self._remember((url, engine), now), now)
            for engine, now in snapshots.items()
        ]

    def _remember(self, key: tuple[str, str], now: Snapshot) -> Snapshot:
        """Add a snapshot, and return the oldest recent one."""
        history = self._history.setdefault(key, deque())
        if history and (now.get("lookups") or 0) < (history[-1].get("lookups") or 0):
            history.clear()  # The engine has restarted.
        history.append(now)
        while len(history) > 2 and now.at - history[0].at > _RECENT_SECONDS:
            history.popleft()
        return history[0]


def metrics_url(given: str) -> str:
    """Accepts a server's address, its /metrics, or the base URL of an OpenAI client."""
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
        series = snapshots.setdefault(engine, Snapshot(time.monotonic(), model, {})).series
        name = name.removeprefix(_PREFIX).removesuffix("_total")
        series.setdefault(name, {})[",".join(labels.values())] = value
    return snapshots


def _figures(then: Snapshot, now: Snapshot) -> Figures:
    seconds = now.at - then.at

    def count(name: str, label: str = "") -> int | None:
        if (value := now.get(name, label)) is not None:
            return int(value)
        return 0 if label in ("peer", "remote") else None  # They have no fill or evictions.

    def gain(name: str, label: str = "") -> float | None:
        old = then.get(name, label)
        new = now.get(name, label)
        return None if old is None or new is None else max(new - old, 0.0)

    def nonzero(name: str) -> dict[str, int] | None:
        values = now.series.get(name)
        return {label: int(n) for label, n in values.items() if n} if values else None

    def refused_share(tier: str) -> float | None:
        """Of the blocks that the tier was offered lately, or since the start if it was idle."""
        for read in (gain, now.get) if tier in _REFUSALS else ():
            refused = read("dropped_blocks", _REFUSALS[tier])
            stored = read("stored_blocks", tier)
            if refused is not None and stored is not None and refused + stored:
                return refused / (refused + stored)
        return None

    tiers = {
        tier: {
            **{name: count(name, tier) for name in ("held_bytes", "budget_bytes", "hit_tokens")},
            "hit_rate": ratio(now.get("hit_tokens", tier), now.get("lookup_tokens")),
            "recent_hit_rate": ratio(gain("hit_tokens", tier), gain("lookup_tokens")),
            "evicted_blocks": count("evicted_blocks", tier),
            "refused_share": refused_share(tier),
        }
        for tier in now.series.get("hit_tokens", {}) | now.series.get("held_bytes", {})
    }
    transfers = {
        route: {
            "bytes": int(size),
            "bytes_per_second": ratio(gain("transfer_bytes", route), seconds),
            "mean_seconds": ratio(
                gain("transfer_seconds_sum", route), gain("transfer_seconds_count", route)
            ),
        }
        for route, size in now.series.get("transfer_bytes", {}).items()
    }
    faults = nonzero("faults")
    hits = now.series.get("hit_tokens")
    return {
        "model": now.model,
        "recent_seconds": seconds,
        **{name: count(name) for name in ("lookups", "lookup_tokens", "peers")},
        "hit_rate": ratio(sum(hits.values()) if hits else None, now.get("lookup_tokens")),
        "prefill_seconds_saved": now.get("prefill_seconds_saved"),
        "tiers": tiers or None,
        "transfers": transfers or None,
        **{name: next(iter(nonzero(name) or ()), None) for name in ("disk_state", "remote_state")},
        **{name: nonzero(name) for name in _BY_LABEL},
        "recent_faults": faults and {k: int(n) for k in faults if (n := gain("faults", k))},
    }


def ratio(part: float | None, whole: float | None) -> float | None:
    return part / whole if part is not None and whole else None
