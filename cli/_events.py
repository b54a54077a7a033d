"""`kvtier events`: follow engines' streams."""

import json
import os
import resource
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from ._terminal import exit_on_error, name_tiers, plural, printable

if TYPE_CHECKING:
    from ..events import Message, Subscriber

_PROMPT_FIELDS = ("token_ids", "lookahead_token_ids")
# An engine's timestamp can be any float, and `time.localtime` refuses very large ones.
_CLOCK_WRAP_S = 2**32


def events(
    endpoints: Annotated[
        list[str],
        Argument(
            help="Engines' events_endpoint, such as ipc:///run/kv/events or tcp://10.0.0.5:5557."
            " Add ?recovery=PORT if the recovery port is mapped to another."
        ),
    ],
    as_json: Annotated[bool, Option("--json", help="Print one JSON object a line.")] = False,
    tokens: Annotated[bool, Option("--tokens", help="Add token ids: users' prompts.")] = False,
    once: Annotated[bool, Option("--once", help="Print what is held now, and exit.")] = False,
    key_file: Annotated[Path | None, Option(help="The engines' events_key_file.")] = None,
) -> None:
    """Print what engines hold in their caches, then every change."""
    from ..events import Subscriber

    with exit_on_error("events"):
        hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
        subscriber = Subscriber(endpoints, key_file=key_file)
    with subscriber:
        try:
            if once:
                all_synced = _print_present_state(subscriber, set(endpoints), as_json, tokens)
                raise typer.Exit(0 if all_synced else 1)
            for message in subscriber:
                _print(message, as_json, tokens)
        except KeyboardInterrupt:
            pass
        except BrokenPipeError:
            # The reader has gone, as with `| head`. Python's flush at exit must not fail too.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _print_present_state(
    subscriber: "Subscriber", engines: set[str], as_json: bool, tokens: bool
) -> bool:
    """Print messages until every engine has synced or failed. Returns whether all synced."""
    from ..events import Synced

    waiting = set(engines)
    all_synced = True
    while waiting:
        message = next(subscriber)
        _print(message, as_json, tokens)
        if message.engine not in waiting:
            continue
        if isinstance(message.event, Synced):
            waiting.remove(message.engine)
        elif _prevents_sync(message):
            waiting.remove(message.engine)
            all_synced = False
    return all_synced


def _prevents_sync(message: "Message") -> bool:
    """Whether a message says that the engine's state cannot be read at present."""
    from ..events import Fault, Silent
    from ..events._messages import KEY_REASONS

    if isinstance(message.event, Fault):
        return message.event.reason in ("recovery", *KEY_REASONS)
    return isinstance(message.event, Silent)


def _print(message: "Message", as_json: bool, tokens: bool) -> None:
    record = _record(message, tokens)
    print(json.dumps(record) if as_json else _line(record), flush=True)


def _record(message: "Message", tokens: bool) -> dict[str, Any]:
    """The JSON object for a message. Token ids are left out unless `tokens` is set."""
    import msgspec

    record: dict[str, Any] = {"engine": message.engine, "ts": time.time()}
    if message.header is not None:
        record["ts"] = message.header.ts
        record["engine_id"] = message.header.engine_id
        record["epoch"] = message.header.epoch
        record["dp_rank"] = message.header.dp_rank
        record["id"] = message.id
    record["type"] = type(message.event).__name__.lower()
    for name, value in msgspec.structs.asdict(message.event).items():
        if tokens or name not in _PROMPT_FIELDS:
            record[name] = msgspec.to_builtins(value, enc_hook=list)
    return record


def _line(record: dict[str, Any]) -> str:
    """A record as one line for a terminal."""
    clock = time.strftime("%H:%M:%S", time.localtime(record["ts"] % _CLOCK_WRAP_S))
    return printable(f"{clock} {record['engine']} {record['type']:<10} {_describe(record)}")


def _describe(record: dict[str, Any]) -> str:
    """The part of a record's line that depends on its type."""
    match record["type"]:
        case "created":
            sizes = ", ".join(f"{tier} {n}" for tier, n in record["blocks_per_tier"].items())
            groups = ", ".join(f"{g['kind']}/{g['block_size']}" for g in record["groups"])
            return f"{record['model']}; room for blocks: {name_tiers(sizes)}; groups: {groups}"
        case "stored":
            text = f"{_blocks(record)} in {_tiers(record['tiers'])}, priority {record['priority']}"
            if "token_ids" in record:
                text += f", tokens {record['token_ids']}"
            return text
        case "updated":
            text = f"{_blocks(record)} {_tiers(record['old_tiers'])} -> {_tiers(record['tiers'])}"
            if record["old_priority"] != record["priority"]:
                text += f", priority {record['old_priority']} -> {record['priority']}"
            return text
        case "removed":
            return _blocks(record)
        case "cleared":
            return _tiers(record["tiers"])
        case "silent":
            return "no heartbeat; is the engine running, with this events_endpoint?"
    return ": ".join(record[name] for name in ("reason", "detail") if name in record)


def _blocks(record: dict[str, Any]) -> str:
    hashes = record["block_hashes"]
    text = plural(len(hashes), "block")
    if hashes:
        text += f" from {hashes[0]:016x}"
    return f"{text} (group {record['group']})"


def _tiers(tiers: tuple[str, ...]) -> str:
    return name_tiers("+".join(tiers)) or "no tier"
