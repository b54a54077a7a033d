"""`kvtier demo`: ask a real engine one question five times, with its prompt in each tier."""

import json
import signal
import sys
import tempfile
import uuid
from collections import Counter
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import typer

from .._terminal import AsJson, name_tiers

_ANSWER_TOKENS = 12
# For each start of the engine: its steps, and how many other prompts evict the text before each.
_STEPS = (
    {"cold": 0, "from the device": 0, "from host memory": 1, "from disk": 3},
    {"after a restart": 0},
)
_NEXT_STEP = """
Next, add kvtier to your own server:
  vllm serve MODEL --kv-transfer-config '{"kv_connector": "KVTierConnector", "kv_role": "kv_both",
    "kv_connector_extra_config": {"host_size": "16GiB"}}'
`kvtier check` tries such a command without starting it, and `kvtier simulate` chooses sizes
from a log of your requests."""
_MISMATCH = """
The answers should all be the same. Next, run `kvtier demo --json`, and report its output with
your GPU and vLLM's version."""


def demo(as_json: AsJson = False) -> None:
    """Ask a real engine about a long text, cold and then from each tier."""
    from rich.console import Console
    from rich.table import Table

    from ...kv_connector._version import require_vllm
    from ...tiering._config.settings import SetupError
    from .server import MODEL, DemoError, has_gpu

    plain = partial(Console, markup=False, emoji=False, highlight=False, soft_wrap=True)
    out = plain()
    err = plain(stderr=True)
    for number in (signal.SIGTERM, signal.SIGHUP):  # So that the engine is stopped too.
        signal.signal(number, lambda *_: sys.exit(1))
    try:
        require_vllm()
        err.print("Looking for a GPU")
        gpu = has_gpu()
        with tempfile.TemporaryDirectory(prefix="kvtier-demo-") as folder, err.status("Working"):
            asked, events = _run(Path(folder), gpu, err.print)
    except (SetupError, DemoError, OSError) as error:
        err.print(f"The demo stopped: {error}")
        raise typer.Exit(1) from None

    first = asked[0]["answer"]
    same = all(step["answer"] == first for step in asked)
    if as_json:
        print(json.dumps({"gpu": gpu, "asked": asked, "answers_match": same, "events": events}))
    else:
        title = f"{MODEL} on the {'GPU' if gpu else 'CPU'}, {asked[0]['prompt_tokens']} tokens"
        table = Table("Asked", "First token", "Cached tokens", "Same answer", title=title)
        for step in asked:
            served = ", ".join(f"{n} {name_tiers(tier)}" for tier, n in step["served"].items())
            match = "yes" if step["answer"] == first else f"NO: {step['answer']!r}"
            seconds = f"{step['first_token_s']:.2f} s"
            table.add_row(name_tiers(step["name"]), seconds, served or "none", match)
        out.print(table)
        out.print(f"Answer: {first!r}")
        out.print(_explain(events))
        out.print(_NEXT_STEP if same else _MISMATCH)
    raise typer.Exit(int(not same))


def _explain(events: Counter[str]) -> str:
    from .server import BLOCK_TOKENS

    return (
        "\nThe demo also followed the engine's events, which tell routers what is cached."
        f"\nIn {events['created']} starts of the engine, blocks of {BLOCK_TOKENS} tokens were:"
        f"\n{events['stored']:6,} added to the cache, or found on disk after the restart"
        f"\n{events['updated']:6,} copied to a tier, or dropped from one but kept in another"
        f"\n{events['removed']:6,} dropped from their last tier"
    )


def _run(
    folder: Path, gpu: bool, say: Callable[[str], None]
) -> tuple[list[dict[str, Any]], Counter[str]]:
    """Returns each step's result, and blocks by type of event. An event with none counts as 1."""
    from ...events import Subscriber
    from .server import DemoServer

    asked: list[dict[str, Any]] = []
    events = Counter[str]()
    endpoint = f"ipc://@kvtier-demo-{uuid.uuid4().hex}"

    def count_events() -> None:
        while messages := subscriber.get_events(0.3):
            for event in (message.event for message in messages if message.id is not None):
                events[type(event).__name__.lower()] += len(getattr(event, "block_hashes", [None]))

    say(f"Starting vLLM on the {'GPU' if gpu else 'CPU'}")
    with Subscriber(endpoint) as subscriber:
        for steps in _STEPS:
            if asked:
                say("Killed vLLM with SIGKILL; starting it again")
            with closing(DemoServer(folder, endpoint, gpu)) as server:
                server.wait_until_ready(say)
                for name, other_prompts in steps.items():
                    for n in range(other_prompts):
                        say(f"Evicting the text with another prompt ({n + 1}/{other_prompts})")
                        server.fill_gpu(10 * len(asked) + n)
                    server.wait_for_flush()
                    say(f"Asking: {name_tiers(name)}")
                    asked.append({"name": name} | server.ask(_question(), _ANSWER_TOKENS))
                    count_events()
    return asked, events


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
