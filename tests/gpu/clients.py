"""What the parts with a real `vllm serve` share."""

import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from tests.offline import SOURCES
from tests.stores import eventually

CLIENTS = 32


def at_once(ask, prompts, clients=CLIENTS):
    with ThreadPoolExecutor(clients) as pool:
        return list(pool.map(ask, prompts))


def served(server):
    """The prompt tokens that each of vLLM's sources has served so far."""
    name = "vllm:prompt_tokens_cached_by_source"
    return Counter({source: int(server.metric(name, source=source)) for source in SOURCES})


def settle(server):
    """Wait until kvtier has no block on its way. Its gauges are a second old at most."""

    def quiet():
        time.sleep(1.2)
        return not server.metric("vllm:kvtier_queued_blocks")

    eventually(quiet)
