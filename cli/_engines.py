"""Calls this user's running engines, for `kvtier purge` and `kvtier drain`."""

import time
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

import msgspec

from ..tiering._runtime.control import Described, Reached
from ..tiering._runtime.rpc import RemoteError

_DESCRIBE_SECONDS = 10.0


class Answer(NamedTuple):
    name: str
    engine: Described | None
    result: Any = None
    problem: str | None = None


def describe_all(engines: Sequence[Reached]) -> list[Answer]:
    answers = []
    for each, (result, problem) in zip(
        engines, _ask(engines, _DESCRIBE_SECONDS, "describe"), strict=True
    ):
        engine = None if problem else msgspec.convert(result, Described)
        model = f" ({engine.model:.80})" if engine else ""
        answers.append(Answer(f"engine {each.pid}{model}", engine, problem=problem))
    return answers


def ask_all(
    engines: Sequence[Reached], known: Sequence[Answer], seconds: float, method: str, *args: Any
) -> list[Answer]:
    """They work at the same time. Each is told that it has `seconds`."""
    outcomes = _ask(engines, seconds + 2, method, *args, seconds)
    return [
        answer._replace(result=result, problem=problem)
        for answer, (result, problem) in zip(known, outcomes, strict=True)
    ]


def _ask(
    engines: Sequence[Reached], seconds: float, method: str, *args: Any
) -> list[tuple[Any, str | None]]:
    deadline = time.monotonic() + seconds

    def outcome(reply: Future[Any]) -> tuple[Any, str | None]:
        try:
            return reply.result(max(deadline - time.monotonic(), 0)), None
        except TimeoutError:
            return None, f"it has not finished in {seconds:g} s"
        except RemoteError as error:
            return None, "it has stopped" if error.kind == "gone" else str(error)

    return list(map(outcome, [engine.channel.call(method, *args) for engine in engines]))
