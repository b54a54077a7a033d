"""Calls this user's running engines, for the commands that need them."""

import time
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple, TypeVar

import msgspec

from ..tiering._runtime.control import Described, Seen
from ..tiering._runtime.receipts import Receipt
from ..tiering._runtime.rpc import RemoteError, refused_call
from ..tiering._runtime.waiting import Deadline, with_reply

T = TypeVar("T")

NO_ENGINE = "no engine is running here: run this in the engine's container or pod"
_DESCRIBE_SECONDS = 10.0
_GONE = "it has stopped, or it runs another release of kvtier than this command"


class Unanswered(NamedTuple):
    """Takes the place of the answer of an engine that gave none."""

    why: str


class RunningEngine(NamedTuple):
    name: str
    seen: Seen
    addresses: Sequence[bytes]  # The places that it only reads, which a purge must erase for it.
    has_sinks: bool  # Whether any of its tiers is written to.
    problem: str | None  # Why it cannot be called.


def describe_all(engines: Sequence[Seen]) -> list[RunningEngine]:
    """Ask each engine for its name and tiers. One that does not answer is kept, with the reason."""
    replies = [_call(engine, engine.problem, "describe") for engine in engines]
    answers = _await_answers(replies, _DESCRIBE_SECONDS, Described)
    running = []
    for engine, answer in zip(engines, answers, strict=True):
        if isinstance(answer, Unanswered):
            name = f"engine {engine.pid}" if engine.pid else "an engine in another container"
            running.append(RunningEngine(name, engine, [], True, answer.why))
        else:
            name, addresses, has_sinks = answer
            running.append(RunningEngine(name, engine, addresses, has_sinks, None))
    return running


def collect_receipts(
    engines: Sequence[RunningEngine], seconds: float, method: str, *args: Any
) -> list[list[Receipt]]:
    """Have the engines work side by side for at most `seconds`, and give each one's receipts.

    An engine that does not answer gets a receipt that says so.
    """
    answers = ask_each(engines, with_reply(seconds), list[Receipt], method, *args, seconds)
    return [
        [Receipt(engine.name, 0, "block", answer.why)] if isinstance(answer, Unanswered) else answer
        for engine, answer in zip(engines, answers, strict=True)
    ]


def ask_each(
    engines: Sequence[RunningEngine], seconds: float, kind: type[T], method: str, *args: Any
) -> list[T | Unanswered]:
    """Call the engines side by side, and give each one's answer as a `kind`."""
    replies = [_call(engine.seen, engine.problem, method, *args) for engine in engines]
    return _await_answers(replies, seconds, kind)


def _call(engine: Seen, problem: str | None, method: str, *args: Any) -> Future[Any]:
    if engine.channel and not problem:
        return engine.channel.call(method, *args)
    return refused_call(RemoteError(problem or _GONE))


def _await_answers(
    replies: Sequence[Future[Any]], seconds: float, kind: type[T]
) -> list[T | Unanswered]:
    """Wait for all the replies for `seconds` in total, and read each as a `kind`."""
    deadline = Deadline.after(time.monotonic, seconds)
    answers: list[T | Unanswered] = []
    for reply in replies:
        try:
            answers.append(msgspec.convert(reply.result(deadline.seconds_left), kind))
        except TimeoutError:
            answers.append(Unanswered("it has not finished in time"))
        except RemoteError as error:
            answers.append(Unanswered(_GONE if error.kind == "gone" else str(error)))
    return answers
