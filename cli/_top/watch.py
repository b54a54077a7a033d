"""Turns samples of engines' metrics into fill, hit rates, transfer rates and faults."""

from collections import deque
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from .scrape import Sample, metrics_url, scrape

RECENT_SECONDS = 30.0
Figures = dict[str, Any]


class Watch:
    def __init__(self, addresses: list[str]) -> None:
        self._urls = list(dict.fromkeys(map(metrics_url, addresses)))
        self._history: dict[tuple[str, str], deque[Sample]] = {}

    def poll(self) -> list[Figures]:
        """An entry for each engine, or one with an `error` for a server that gave none."""
        with ThreadPoolExecutor(min(len(self._urls), 32)) as pool:
            return [entry for entries in pool.map(self._poll, self._urls) for entry in entries]

    def _poll(self, url: str) -> list[Figures]:
        try:
            samples = scrape(url)
        except ValueError as error:
            return [{"url": url, "error": str(error)}]
        return [
            {"url": url, "error": None, "engine": engine}
            | _figures(self._earlier((url, engine), sample), sample)
            for engine, sample in samples.items()
        ]

    def _earlier(self, key: tuple[str, str], sample: Sample) -> Sample:
        history = self._history.setdefault(key, deque())
        if history and sample.get("lookups") < history[-1].get("lookups"):
            history.clear()  # The engine has restarted.
        history.append(sample)
        while len(history) > 2 and sample.at - history[0].at > RECENT_SECONDS:
            history.popleft()
        return history[0]


def _figures(then: Sample, now: Sample) -> Figures:
    seconds = now.at - then.at

    def gain(name: str, label: str = "") -> float:
        return max(now.get(name, label) - then.get(name, label), 0.0)

    def nonzero(name: str) -> dict[str, int]:
        return {label: int(value) for label, value in now.series.get(name, {}).items() if value}

    tiers = {
        tier: {
            "held_bytes": int(now.get("held_bytes", tier)),
            "budget_bytes": int(now.get("budget_bytes", tier)),
            "hit_tokens": int(tokens),
            "hit_rate": _ratio(tokens, now.get("lookup_tokens")),
            "recent_hit_rate": _ratio(gain("hit_tokens", tier), gain("lookup_tokens")),
            "evicted_blocks": int(now.get("evicted_blocks", tier)),
        }
        for tier, tokens in now.series.get("hit_tokens", {}).items()
    }
    transfers = {
        route: {
            "bytes": int(size),
            "bytes_per_second": _ratio(gain("transfer_bytes", route), seconds),
            "mean_seconds": _ratio(
                gain("transfer_seconds_sum", route), gain("transfer_seconds_count", route)
            ),
        }
        for route, size in now.series.get("transfer_bytes", {}).items()
    }
    return {
        "model": now.model,
        "recent_seconds": seconds,
        "lookups": int(now.get("lookups")),
        "lookup_tokens": int(now.get("lookup_tokens")),
        "tiers": tiers,
        "transfers": transfers,
        "disk_state": next(iter(nonzero("disk_state")), None),
        "peers": int(now.get("peers")),
        "copy_paths": nonzero("copy_paths"),
        **{
            name: nonzero(name)
            for name in ("flushers", "queued_blocks", "misses", "dropped_blocks", "faults")
        },
        "recent_faults": {k: int(n) for k in nonzero("faults") if (n := gain("faults", k))},
    }


def _ratio(part: float, whole: float) -> float | None:
    return part / whole if whole else None
