"""The demo's steps: one question, asked with its prompt in each tier in turn."""

import uuid
from collections import Counter
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from ...events import Subscriber
from .._terminal import name_tiers
from .results import Results
from .server import DemoServer, Reply

_ANSWER_TOKENS = 12
_QUIET_SECONDS = 0.3  # After this long without an event, a step's events have all arrived.


class _Step(NamedTuple):
    """One asking of the question, after some other prompts have pushed it out of faster tiers."""

    name: str
    other_prompts: int = 0


_STEPS_BY_START = (
    (
        _Step("cold"),
        _Step("from the device"),
        _Step("from host memory", other_prompts=1),
        _Step("from disk", other_prompts=3),
    ),
    (_Step("after a restart"),),
)


def run_steps(folder: Path, gpu: bool, say: Callable[[str], None]) -> Results:
    """Start the engine twice with its disk tier in `folder`, and take every step."""
    results = Results({}, Counter())
    endpoint = f"ipc://@kvtier-demo-{uuid.uuid4().hex}"
    say(f"Starting vLLM on the {'GPU' if gpu else 'CPU'}")
    with Subscriber(endpoint) as subscriber:
        for steps in _STEPS_BY_START:
            if results.replies:
                say("Killed vLLM with SIGKILL; starting it again")
            with closing(DemoServer(folder, endpoint, gpu)) as server:
                server.wait_until_ready(say)
                for step in steps:
                    results.replies[step.name] = _take(step, server, say)
                    results.events.update(_count_events(subscriber))
    return results


def _take(step: _Step, server: DemoServer, say: Callable[[str], None]) -> Reply:
    for number in range(1, step.other_prompts + 1):
        say(f"Evicting the text with another prompt ({number}/{step.other_prompts})")
        server.fill_device()
    server.wait_for_flush()
    say(f"Asking: {name_tiers(step.name)}")
    return server.ask(_question(), _ANSWER_TOKENS)


def _count_events(subscriber: Subscriber) -> Counter[str]:
    """Count the blocks in new events, by the type of event. One without blocks counts once."""
    counts = Counter[str]()
    while messages := subscriber.get_events(_QUIET_SECONDS):
        for message in messages:
            if message.id is None:  # This is a notice from the subscriber, not an event.
                continue
            hashes = getattr(message.event, "block_hashes", None)
            counts[type(message.event).__name__.lower()] += 1 if hashes is None else len(hashes)
    return counts


def _question() -> str:
    ships = ("Albatross", "Curlew", "Dunlin", "Fulmar", "Gannet", "Kestrel", "Petrel")
    cargoes = ("timber", "salt", "wool", "copper", "barley")
    log = [
        f"On day {day} the {ships[day % 7]} came in with {day * 13 % 90 + 10} tons of"
        f" {cargoes[day % 5]}."
        for day in range(1, 50)
    ]
    log.insert(40, "The harbour master's cat is called Biscuit.")
    return "\n".join(["This is a harbour's log.", *log, "What is the harbour master's cat called?"])
