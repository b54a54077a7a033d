"""Time, threads and channels, in one place so that a simulation can put its own there."""

import contextlib
import itertools
import secrets
import socket
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, Future
from typing import Any, TypeVar

from .control import is_listening, open_control
from .machine import this_machine
from .processes import start_server
from .rpc import Address, Channel, Connection, Handlers, Listener, dial, start_thread
from .stats import log
from .threads import ThreadPool

T = TypeVar("T")
_NAME_BYTES = 8
_LONG_TICK_SECONDS = 0.0005
_PAUSE_SECONDS = 0.0002
_WAIT_SECONDS = 0.001


def all_done(futures: Sequence[Future[Any]]) -> Future[None]:
    """A future that is done when all of these are."""
    done: Future[None] = Future()
    arrivals = itertools.count()

    def arrive(_: object = None) -> None:
        if next(arrivals) == len(futures):
            done.set_result(None)

    for future in futures:
        future.add_done_callback(arrive)
    arrive()  # This last arrival also ends the wait when there are no futures.
    return done


class Runtime:
    """One process's threads and sockets. `close` ends them, the last made first.

    Whoever gets a connection from `listen` or `start_process` must close that.
    """

    def __init__(self) -> None:
        self.name = secrets.token_hex(_NAME_BYTES)  # No other process, or later run, has it.
        self.machine = this_machine()
        self._epoch = time.time() - time.monotonic()
        self._closers: list[Callable[[], object]] = []

    def now(self) -> float:
        """Seconds that never go back, and can be compared with those of an earlier run."""
        return self._epoch + time.monotonic()

    def thread_pool(self, name: str, threads: int) -> ThreadPool:
        pool = ThreadPool(name, threads)
        self._closers.append(pool.close)
        return pool

    def repeat(self, name: str, tick: Callable[[], float]) -> Callable[[], None]:
        """Call `tick` again and again on a thread, after the seconds that it returns each time.

        The result is a function that ends the present pause.
        """
        woken = threading.Event()
        stopped = threading.Event()

        def loop() -> None:
            while not stopped.is_set():
                woken.clear()
                began = time.monotonic()
                seconds = tick()
                # Python's locks are not fair. Without a pause, a long job would take the manager's
                # lock again at once, and the engine's thread would never get it.
                if time.monotonic() > began + _LONG_TICK_SECONDS:
                    time.sleep(_PAUSE_SECONDS)
                if seconds > 0 and not stopped.is_set():
                    woken.wait(seconds)

        start_thread(name, loop)
        # `close` calls these in reverse, so the loop is marked as stopped before it is woken.
        self._closers += (woken.set, stopped.set)
        return woken.set

    def wait_for(self, future: Future[Any], seconds: float) -> bool:
        """Block until the future is done, and give False if the time is up first.

        It is for start-up, resets and scripts, never for a step.
        """
        with contextlib.suppress(TimeoutError, CancelledError):
            future.exception(min(seconds, threading.TIMEOUT_MAX))
        return future.done()

    def wait(self, done: Callable[[], bool], seconds: float) -> bool:
        """Like `wait_for`, but poll a test, for a state that no single future stands for."""
        deadline = time.monotonic() + seconds
        while not done():
            if time.monotonic() >= deadline:
                return False
            time.sleep(_WAIT_SECONDS)
        return True

    def result(self, future: Future[T], seconds: float | None = None) -> T:
        """Block for a future's result. Raises `TimeoutError`.

        Call it only on a `thread_pool`'s thread, since the simulation can suspend no other.
        """
        return future.result(seconds)

    def listen(
        self, handlers: Handlers, connected: Callable[[Connection], None], host: str | None = None
    ) -> Address:
        """Accept private channels, and pass each to `connected`.

        With no `host`, any number of callers can come over a Unix socket. With one, a single caller
        can come over TCP.
        """

        def welcome(connection: socket.socket) -> None:
            connected(Channel(connection, handlers))
            if host:  # A port is open to the network only until its one caller has come.
                listener.close()

        listener = Listener(welcome, host)
        self._closers.append(listener.close)
        return listener.address

    def take_commands(self, handlers: Handlers) -> None:
        """Answer these calls from any process of this user on this machine."""
        self._closers.append(open_control(self.name, handlers).close)

    def has_ended(self, machine: str, name: str) -> bool:
        """Whether an engine's runtime is known to have ended. Only its own machine can know."""
        return machine == self.machine and not is_listening(name)

    def connect(self, address: Address, handlers: Handlers) -> Connection:
        channel = Channel(dial(address), handlers)
        self._closers.append(channel.close)
        return channel

    def start_process(self, serve: Callable[..., None], *arguments: str) -> Connection:
        """Start a process that ends when the connection is closed. Raises `OSError`.

        It calls `serve` with a runtime, the `Handlers` to fill in, and these arguments.
        """
        return start_server(f"{serve.__module__}:{serve.__name__}", arguments)

    def on_close(self, closer: Callable[[], object]) -> None:
        self._closers.append(closer)

    def close(self) -> None:
        while self._closers:
            try:
                self._closers.pop()()
            except Exception as error:  # After a device fault, the rest must still be let go.
                log.warning("kvtier: a step of closing failed: %r", error)
