"""kvtier's metrics on vLLM's own /metrics.

vLLM carries a connector's figures only with a step's output. So the API server also fetches them
once a second, and they stay true while the engine is idle.
"""

import contextlib
import threading
import time
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.metrics import (
    KVConnectorPromMetrics,
    KVConnectorStats,
)

from ..tiering._runtime.rpc import Address, Channel, RemoteError, dial
from ..tiering._runtime.stats import Report
from ..tiering._scheduler.admission import Admission
from ..tiering._scheduler.manager import Cache
from ..tiering._scheduler.metrics import PREFIX, SERIES, report

_PERIOD = 1.0
_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)


class Reports(KVConnectorStats):
    def reset(self) -> None:
        self.data = {}

    def is_empty(self) -> bool:
        return not self.data

    def aggregate(self, other: KVConnectorStats) -> "Reports":
        reports = [*self.data.get("reports", ()), *other.data.get("reports", ())]
        return Reports(self.data | other.data | {"reports": reports})

    def reduce(self) -> dict[str, int | float]:
        """For vLLM's periodic log line."""
        levels = Report(*self.data["reports"][-1]).levels
        held = {tier: levels[f"held_bytes:{tier}"] for tier in ("cpu", "disk")}
        return {f"kvtier {tier} MiB": round(size / 2**20) for tier, size in held.items()}


class Reporter:
    """In the scheduler. Each count goes out once, by whichever way asks first."""

    def __init__(self, cache: Cache, admission: Admission) -> None:
        self._cache, self._admission = cache, admission
        self._address = cache.tasks.runtime.listen({"report": self._report}, lambda _: None)
        self._due = 0.0

    def after_step(self) -> Reports | None:
        stats, now = self._cache.tasks.stats, self._cache.tasks.runtime.now()
        if now < self._due and not stats.urgent:
            return None
        self._due = now + _PERIOD
        return Reports({"reports": [self._report()], "address": self._address})

    def _report(self) -> Report:
        with self._cache.tasks.lock:
            loading = sum(len(load.rows) for load in self._admission.loading.values())
            return report(self._cache, loading)


class Metrics(KVConnectorPromMetrics):
    """In the API server."""

    def __init__(
        self,
        vllm_config: Any,
        metric_types: Any,
        labelnames: list[str],
        per_engine_labelvalues: Any,
    ) -> None:
        super().__init__(vllm_config, metric_types, labelnames, per_engine_labelvalues)
        kinds: dict[str, tuple[Any, dict[str, Any]]] = {
            "counter": (self._counter_cls, {}),
            "gauge": (self._gauge_cls, {"multiprocess_mode": "mostrecent"}),
            "histogram": (self._histogram_cls, {"buckets": _BUCKETS}),
        }
        self._series: dict[tuple[int, str], Any] = {}
        self._followed: set[int] = set()
        for name, series in SERIES.items():
            make, options = kinds[series.kind]
            labels = [*labelnames, series.label] if series.label else labelnames
            metric = make(
                name=PREFIX + name, documentation=series.help, labelnames=labels, **options
            )
            for engine, values in per_engine_labelvalues.items():
                for value in series.values:
                    child = metric.labels(*values, *([value] if series.label else []))
                    self._series[engine, f"{name}:{value}"] = child

    def observe(self, transfer_stats_data: dict[str, Any], engine_idx: int = 0) -> None:
        for fields in transfer_stats_data["reports"]:
            self._record(engine_idx, Report(*fields))
        if engine_idx not in self._followed:
            self._followed.add(engine_idx)
            args = engine_idx, Address(*transfer_stats_data["address"])
            threading.Thread(
                target=self._follow, args=args, name="kvtier-metrics", daemon=True
            ).start()

    def _record(self, engine: int, latest: Report) -> None:
        for name, amount in latest.counts.items():
            self._series[engine, name].inc(amount)
        for route, seconds in latest.timings:
            self._series[engine, f"transfer_seconds:{route}"].observe(seconds)
        for name, level in latest.levels.items():
            self._series[engine, name].set(level)

    def _follow(self, engine: int, address: Address) -> None:
        # An engine on another machine cannot be reached, and reports only with its steps.
        with contextlib.suppress(OSError, RemoteError):
            channel = Channel(dial(address), {})
            while True:
                time.sleep(_PERIOD)
                self._record(engine, Report(*channel.call("report").result()))
