"""Calls to an object in another process, with names, arguments and results that mypy checks.

The class marks methods with `served`, and its process adds `handlers_of(instance)` to its handlers.
A caller names the method itself: `yield from shards.ask(Shard.claim, number, generation, False)`.
"""

import functools
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar, get_type_hints

from .rpc import Connection
from .tasks import replies
from .waiting import Task

Method = TypeVar("Method", bound=Callable[..., Any])
Service = TypeVar("Service")
Result = TypeVar("Result")
Args = ParamSpec("Args")

# For each served method, by its qualified name: how long a caller waits for the reply.
_SECONDS: dict[str, float] = {}


def served(seconds: float) -> Callable[[Method], Method]:
    """Let other processes call a method. A call has stalled if it takes more than `seconds`."""

    def mark(method: Method) -> Method:
        _SECONDS[method.__qualname__] = seconds
        return method

    return mark


def handlers_of(service: object) -> dict[str, Callable[..., Any]]:
    """The served methods of an object, for `Handlers.add`."""
    owner = type(service)
    names = (name for name in vars(owner) if f"{owner.__qualname__}.{name}" in _SECONDS)
    return {name: getattr(service, name) for name in names}


@functools.cache
def _result_type(method: Callable[..., Any]) -> Any:
    return get_type_hints(method)["return"]


class Replies(Generic[Result]):
    """The replies to one call that has been sent to some processes."""

    def __init__(self, method: Callable[..., Result], futures: list[Future[Any]]) -> None:
        self.futures = futures
        self._method = method

    def results(self, seconds: float | None = None) -> Task[list[Result]]:
        """Wait for them all, by default for as long as the method says. Raises `RemoteError`."""
        method = self._method
        if seconds is None:
            seconds = _SECONDS[method.__qualname__]
        return replies(self.futures, method.__name__, seconds, _result_type(method))


class Stub(Generic[Service]):
    """A proxy for one class's instance in each of several processes. There may be no processes."""

    def __init__(self, service: type[Service], connections: Sequence[Connection]) -> None:
        self._service = service
        self._connections = connections

    def __len__(self) -> int:
        return len(self._connections)

    def send(
        self,
        method: Callable[Concatenate[Service, Args], Result],
        /,
        *args: Args.args,
        **keywords: Args.kwargs,
    ) -> Replies[Result]:
        """Make the call in each process, and do not wait. Arguments go by position only."""
        if keywords or method.__qualname__ not in _SECONDS:
            raise TypeError(f"{self._service.__name__} does not serve this call of {method!r}")
        futures = [connection.call(method.__name__, *args) for connection in self._connections]
        return Replies(method, futures)

    def ask(
        self,
        method: Callable[Concatenate[Service, Args], Result],
        /,
        *args: Args.args,
        **keywords: Args.kwargs,
    ) -> Task[list[Result]]:
        """Make the call in each process, and give the results. Raises `RemoteError`."""
        return (yield from self.send(method, *args, **keywords).results())

    def ask_one(
        self,
        method: Callable[Concatenate[Service, Args], Result],
        /,
        *args: Args.args,
        **keywords: Args.kwargs,
    ) -> Task[Result]:
        """Make the call in this stub's only process, and give the result. Raises `RemoteError`."""
        (result,) = yield from self.ask(method, *args, **keywords)
        return result
