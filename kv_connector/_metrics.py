"""kvtier's metrics on vLLM's own /metrics.

vLLM carries a connector's figures only with a step's output. So the API server also fetches them
once a second, and they stay true while the engine is idle.
"""

import contextlib
import itertools
import threading
import time
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.metrics import (
    KVConnectorPromMetrics,
    KVConnectorStats,
)

from ..tiering._build import metric_series
from ..tiering._runtime import Address, Channel, Handlers, RemoteError, Report, Runtime, dial
from ..tiering._scheduler import PREFIX, CacheManager

_PERIOD = 1.0
_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)


class Reports(KVConnectorStats):
    """kvtier's figures in the form that vLLM carries to the API server.

    `data` has a list of `Report`s, and the address at which more can be fetched.
    """

    def reset(self) -> None:
        self.data = {}

    def is_empty(self) -> bool:
        return not self.data

    def aggregate(self, other: KVConnectorStats) -> "Reports":
        reports = [*self.data.get("reports", ()), *other.data.get("reports", ())]
        return Reports(self.data | other.data | {"reports": reports})

    def reduce(self) -> dict[str, int | float]:
        """For vLLM's periodic log line."""
        levels: dict[str, float] = {}
        for fields in self.data["reports"]:
            levels |= Report(*fields).levels
        held: dict[str, int | float] = {}
        for series, size in levels.items():
            name, _, tier = series.partition(":")
            if name == "held_bytes" and tier != "gpu":
                held[f"kvtier {tier} MiB"] = round(size / 2**20)
        return held


class Reporter:
    """Hands out the manager's reports, after a step or when the API server calls for one.

    Each count is in only one report, whichever way that report travels.
    """

    def __init__(self, runtime: Runtime, manager: CacheManager) -> None:
        self._now = runtime.now
        self._manager = manager
        self._address = runtime.listen(Handlers(report=manager.report), lambda _: None)
        self._due = 0.0

    def after_step(self) -> Reports | None:
        report = self._next_report()
        return Reports({"reports": [report], "address": self._address}) if report else None

    def _next_report(self) -> Report | None:
        now = self._now()
        if now < self._due:
            return self._manager.urgent_report()
        self._due = now + _PERIOD
        return self._manager.report()


class Metrics(KVConnectorPromMetrics):
    """The Prometheus series, in the API server. Its loop and a thread for each engine set them."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        labelnames = self._labelnames
        kinds: dict[str, tuple[Any, dict[str, Any]]] = {
            "counter": (self._counter_cls, {}),
            "gauge": (self._gauge_cls, {"multiprocess_mode": "mostrecent"}),
            "histogram": (self._histogram_cls, {"buckets": _BUCKETS}),
        }
        self._metrics: dict[str, Any] = {}
        self._engines = self.per_engine_labelvalues
        self._followed: set[int] = set()
        for name, series in metric_series().items():
            make, options = kinds[series.kind]
            labels = [*labelnames, series.label] if series.label else labelnames
            self._metrics[name] = make(
                name=PREFIX + name, documentation=series.help, labelnames=labels, **options
            )
            for engine, value in itertools.product(self._engines, series.values):
                self._series(engine, f"{name}:{value}")

    def observe(self, transfer_stats_data: dict[str, Any], engine_idx: int = 0) -> None:
        for fields in transfer_stats_data["reports"]:
            self._record(engine_idx, Report(*fields))
        if engine_idx not in self._followed:
            self._followed.add(engine_idx)
            args = engine_idx, Address(*transfer_stats_data["address"])
            threading.Thread(
                target=self._follow, args=args, name="kvtier-metrics", daemon=True
            ).start()

    def _series(self, engine: int, series: str) -> Any:
        name, _, value = series.partition(":")
        own_labels = [value] if value else []
        return self._metrics[name].labels(*self._engines[engine], *own_labels)

    def _record(self, engine: int, latest: Report) -> None:
        for name, amount in latest.counts.items():
            self._series(engine, name).inc(amount)
        for route, seconds in latest.timings:
            self._series(engine, f"transfer_seconds:{route}").observe(seconds)
        for name, level in latest.levels.items():
            self._series(engine, name).set(level)

    def _follow(self, engine: int, address: Address) -> None:
        """Fetch an engine's report once a second, until the engine can no longer be reached."""
        # An engine on another machine cannot be reached, and reports only with its steps.
        with contextlib.suppress(OSError, RemoteError):
            channel = Channel(dial(address), Handlers())
            while True:
                time.sleep(_PERIOD)
                self._record(engine, Report(*channel.call("report").result()))
