"""`kvtier events`: follow engines' streams."""

import json
import os
import resource
import sys
import time
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, cast

import typer
from typer import Argument, Option

from ._terminal import exit_on_error, name_tiers, plural, printable

if TYPE_CHECKING:
    from ..events import Event, Message

_PROMPT_FIELDS = ("token_ids", "lookahead_token_ids")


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
    from ..events import Fault, Silent, Subscriber, Synced
    from ..events._messages import KEY_REASONS

    with exit_on_error("events"):
        most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
        subscriber = Subscriber(endpoints, key_file=key_file)
    waiting = set(endpoints)
    failed = False
    with subscriber:
        try:
            for message in subscriber:
                record = _record(message, tokens)
                print(json.dumps(record, default=list) if as_json else _line(record), flush=True)
                event = message.event
                stuck = isinstance(event, Fault) and event.reason in ("recovery", *KEY_REASONS)
                if message.engine in waiting and (stuck or isinstance(event, Synced | Silent)):
                    waiting.remove(message.engine)
                    failed |= not isinstance(event, Synced)
                if once and not waiting:
                    raise typer.Exit(int(failed))
        except KeyboardInterrupt:
            pass
        except BrokenPipeError:
            # The reader has gone, as with `| head`. Python's flush at exit must not fail too.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _record(message: "Message", tokens: bool) -> dict[str, Any]:
    from ..events._wire import event_fields

    record: dict[str, Any] = {"engine": message.engine, "ts": time.time()}
    event = message.event
    if message.header is None:
        return record | {"type": type(event).__name__.lower(), **asdict(event)}
    header = message.header
    record |= {"ts": header.ts, "engine_id": header.engine_id, "epoch": header.epoch}
    record |= {"dp_rank": header.dp_rank, "id": message.id, **event_fields(cast("Event", event))}
    return {name: value for name, value in record.items() if tokens or name not in _PROMPT_FIELDS}


def _line(record: dict[str, Any]) -> str:
    clock = time.strftime("%H:%M:%S", time.localtime(record["ts"] % 2**32))
    return printable(f"{clock} {record['engine']} {record['type']:<10} {_describe(record)}")


def _describe(record: dict[str, Any]) -> str:
    match record["type"]:
        case "created":
            sizes = ", ".join(f"{tier} {n}" for tier, n in record["blocks_per_tier"].items())
            groups = ", ".join(f"{g['kind']}/{g['block_size']}" for g in record["groups"])
            return f"{record['model']}; room for blocks: {name_tiers(sizes)}; groups: {groups}"
        case "stored":
            text = f"{_blocks(record)} in {_tiers(record['tiers'])}, priority {record['priority']}"
            return text + (f", tokens {record['token_ids']}" if "token_ids" in record else "")
        case "updated":
            text = f"{_blocks(record)} {_tiers(record['old_tiers'])} -> {_tiers(record['tiers'])}"
            old = record["old_priority"]
            new = record["priority"]
            return text + (f", priority {old} -> {new}" if old != new else "")
        case "removed":
            return _blocks(record)
        case "cleared":
            return _tiers(record["tiers"])
        case "silent":
            return "no heartbeat; is the engine running, with this events_endpoint?"
    return ": ".join(record[name] for name in ("reason", "detail") if name in record)


def _blocks(record: dict[str, Any]) -> str:
    hashes = record["block_hashes"]
    first = f" from {hashes[0]:016x}" if hashes else ""
    return f"{plural(len(hashes), 'block')}{first} (group {record['group']})"


def _tiers(tiers: tuple[str, ...]) -> str:
    return name_tiers("+".join(tiers)) or "no tier"
