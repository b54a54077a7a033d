"""Reads kvtier's series from a server's /metrics."""

import http.client
import math
import re
import time
import urllib.error
import urllib.request
from typing import NamedTuple
from urllib.parse import urlsplit

_SECONDS = 5.0
_MOST_BYTES = 64 << 20
_SAMPLE = re.compile(r"^vllm:kvtier_(\w+)\{(.*)\} (\S+)", re.MULTILINE)
_LABEL = re.compile(r'\b(\w{1,64})="((?:[^"\\]|\\.)*)"')
# Engines are inside the network. A proxy that is set for downloads would not reach them.
_opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Sample(NamedTuple):
    """One engine at one moment."""

    at: float
    model: str
    series: dict[str, dict[str, float]]  # By name, then by the value of kvtier's own label.

    def get(self, name: str, label: str = "") -> float:
        return self.series.get(name, {}).get(label, 0.0)


def metrics_url(given: str) -> str:
    """People have the server's address at hand, or the one that they give to an OpenAI client."""
    try:
        parts = urlsplit(given if "://" in given else f"http://{given}")
        valid = parts.scheme in ("http", "https") and parts.port != 0 and not parts.username
        host = parts.hostname or ""
    except ValueError:
        valid, host = False, ""
    if not valid or not host or host.isdigit():
        raise ValueError(f"{given!r} is not a server's address, such as http://127.0.0.1:8000")
    path = parts.path.rstrip("/").removesuffix("/v1").removesuffix("/metrics")
    return parts._replace(path=f"{path}/metrics").geturl()


def scrape(url: str) -> dict[str, Sample]:
    """A sample for each data-parallel rank. Raises `ValueError` with a message for the user."""
    try:
        with _opener.open(url, timeout=_SECONDS) as reply:
            text = reply.read(_MOST_BYTES).decode(errors="replace")
    except urllib.error.HTTPError as error:
        error.close()
        raise ValueError(f"it answered {error.code} {error.reason:.80}") from None
    except (OSError, http.client.HTTPException) as error:
        raise ValueError(f"no answer: {getattr(error, 'reason', error)!s:.120}") from None
    if not (samples := _parse(text, time.monotonic())):
        raise ValueError("no kvtier metrics: it needs the connector, and no --disable-log-stats")
    return samples


def _parse(text: str, now: float) -> dict[str, Sample]:
    samples: dict[str, Sample] = {}
    for name, pairs, number in _SAMPLE.findall(text):
        if name.endswith(("_created", "_bucket")) or not math.isfinite(value := _number(number)):
            continue
        labels = {key: _unescape(text) for key, text in _LABEL.findall(pairs)}
        engine, model = labels.pop("engine", "0"), labels.pop("model_name", "")
        series = samples.setdefault(engine, Sample(now, model, {})).series
        series.setdefault(name.removesuffix("_total"), {})[",".join(labels.values())] = value
    return samples


def _number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return math.nan


def _unescape(text: str) -> str:
    return re.sub(r"\\(.)", lambda match: "\n" if match[1] == "n" else match[1], text)
