"""What the demo found, and how it is shown."""

import json
from collections import Counter
from typing import NamedTuple

from rich.console import Console
from rich.table import Table

from .._terminal import name_tiers
from .server import BLOCK_TOKENS, MODEL, Reply

_NEXT_STEP = """
Next, add kvtier to your own server:
  vllm serve MODEL --kv-transfer-config '{"kv_connector": "KVTierConnector", "kv_role": "kv_both",
    "kv_connector_extra_config": {"host_size": "16GiB"}}'
With KVTIER_CHECK=1, such a command is checked and not started. `kvtier simulate` chooses sizes
from a log of your requests."""
_MISMATCH = """
The answers should all be the same. Next, run `kvtier demo --json`, and report its output with
your GPU and vLLM's version."""


class Results(NamedTuple):
    """The reply to each step by the step's name, and the blocks in each type of event."""

    replies: dict[str, Reply]
    events: Counter[str]

    @property
    def answers_match(self) -> bool:
        return len({reply.answer for reply in self.replies.values()}) == 1


def print_json(results: Results, gpu: bool) -> None:
    summary = {
        "gpu": gpu,
        "asked": [{"name": name} | reply._asdict() for name, reply in results.replies.items()],
        "answers_match": results.answers_match,
        "events": results.events,
    }
    print(json.dumps(summary))


def print_text(results: Results, gpu: bool, console: Console) -> None:
    first, *_ = results.replies.values()
    title = f"{MODEL} on the {'GPU' if gpu else 'CPU'}, {first.prompt_tokens} tokens"
    table = Table("Asked", "First token", "Cached tokens", "Same answer", title=title)
    for name, reply in results.replies.items():
        served = [f"{tokens} {name_tiers(tier)}" for tier, tokens in reply.served.items()]
        table.add_row(
            name_tiers(name),
            f"{reply.first_token_s:.2f} s",
            ", ".join(served) or "none",
            "yes" if reply.answer == first.answer else f"NO: {reply.answer!r}",
        )
    console.print(table)
    console.print(f"Answer: {first.answer!r}")
    console.print(_explain(results.events))
    console.print(_NEXT_STEP if results.answers_match else _MISMATCH)


def _explain(events: Counter[str]) -> str:
    return (
        "\nThe demo also followed the engine's events, which tell routers what is cached."
        f"\nIn {events['created']} starts of the engine, blocks of {BLOCK_TOKENS} tokens were:"
        f"\n{events['stored']:6,} added to the cache, or found on disk after the restart"
        f"\n{events['updated']:6,} copied to a tier, or dropped from one but kept in another"
        f"\n{events['removed']:6,} dropped from their last tier"
    )
