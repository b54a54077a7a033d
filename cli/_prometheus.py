"""Reads a vLLM server's /metrics."""

import contextlib
import math
import urllib.request

from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

_MAX_BYTES = 64 << 20
# Engines are inside the network, where a proxy that is set for downloads cannot reach them.
direct_http = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def read_samples(url: str, prefix: str, timeout: float) -> list[Sample]:
    """The finite samples whose names start with `prefix`."""
    with direct_http.open(url, timeout=timeout) as reply:
        lines = reply.read(_MAX_BYTES).decode(errors="replace").split("\n")
    samples: list[Sample] = []
    # Line by line, so that a bad line loses only itself and vLLM's other series cost no parsing.
    for line in lines:
        if not line.startswith(prefix):
            continue
        with contextlib.suppress(ValueError, IndexError, OverflowError):
            for family in text_string_to_metric_families(line):
                samples += [sample for sample in family.samples if math.isfinite(sample.value)]
    return samples
