"""The demo's five questions, and what has to happen between them."""

import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from ...events import Subscriber
from .server import BLOCK_TOKENS, DemoServer, free_port

# SmolLM2-135M has K and V in 30 layers of 3 heads of 64.
_BLOCK_ELEMENTS = 2 * 30 * 3 * 64 * BLOCK_TOKENS
# Room for the text and for blocks on their way to and from disk, but not for a second text.
_HOST_BLOCKS = 130
_SOURCES = ("device", "host", "disk")
_ANSWER_TOKENS, _FLUSH_SECONDS = 12, 60


class Stop(NamedTuple):
    name: str
    first_token_s: float
    prompt_tokens: int
    served: dict[str, int]
    answer: str


def question() -> str:
    ships = ("Albatross", "Curlew", "Dunlin", "Fulmar", "Gannet", "Kestrel", "Petrel")
    cargoes = ("timber", "salt", "wool", "copper", "barley")
    lines = [
        f"On day {day} the {ships[day % 7]} came in with {day * 13 % 90 + 10} tons of"
        f" {cargoes[day % 5]}."
        for day in range(1, 50)
    ]
    lines.insert(40, "The harbour master's cat is called Biscuit.")
    return "\n".join(
        ["This is a harbour's log.", *lines, "What is the harbour master's cat called?"]
    )


def tour(
    folder: Path, gpu: bool, progress: Callable[[str], None]
) -> tuple[list[Stop], Counter[str]]:
    """Gives the stops, and how many blocks each type of event spoke of."""
    settings = {
        "host_size": _HOST_BLOCKS * _BLOCK_ELEMENTS * (2 if gpu else 4),
        "disk_path": str(folder / "kv"),
        "disk_size": "512MiB",
        "events_endpoint": f"tcp://127.0.0.1:{free_port()}",
        "policy": "lru",
    }
    stops, heard = list[Stop](), Counter[str]()
    with ExitStack() as cleanup:
        subscriber = cleanup.enter_context(Subscriber(str(settings["events_endpoint"])))

        def listen() -> None:
            while messages := subscriber.get_events(0.3):
                for message in messages:
                    if message.id is not None:
                        blocks = getattr(message.event, "block_hashes", "1")
                        heard[type(message.event).__name__.lower()] += len(blocks)

        def start() -> DemoServer:
            server = DemoServer(settings, gpu, folder / "vllm.log")
            cleanup.callback(server.kill)
            server.wait()
            server.ask("WorkerInfo", 2)  # So that no time below includes the engine's warming up.
            return server

        def visit(name: str, other_prompts: int = 0) -> None:
            for number in range(other_prompts):
                progress(f"Evicting the text with another prompt ({number + 1}/{other_prompts})")
                server.fill_device(10 * len(stops) + number)
            _wait_for_flush(server)
            progress(f"Asking: {name}")
            before = _served(server)
            answer = server.ask(question(), _ANSWER_TOKENS)
            served = dict(_served(server) - before)
            stops.append(
                Stop(name, answer.first_token_s, answer.prompt_tokens, served, answer.text)
            )
            listen()

        progress(
            f"Starting vLLM on the {'GPU' if gpu else 'CPU'} (the first time, with a download)"
        )
        server = start()
        visit("cold")
        visit("from the device")
        visit("from host memory", other_prompts=1)
        visit("from disk", other_prompts=3)
        progress("Killing vLLM with SIGKILL, and starting it again")
        server.kill()
        server = start()
        visit("after a restart")
    return stops, heard


def _served(server: DemoServer) -> Counter[str]:
    name = "vllm:prompt_tokens_cached_by_source_total"
    return Counter({source: server.metric(name, f'source="{source}"') for source in _SOURCES})


def _wait_for_flush(server: DemoServer) -> None:
    for _ in range(_FLUSH_SECONDS):
        time.sleep(1.2)  # Gauges are renewed once a second.
        if not server.metric("vllm:kvtier_queued_blocks"):
            return
