"""The process that is Ray's driver for an engine. Its standard input is a socket to that engine.

A driver exits when it loses its head, and Ray's children die with the thread that started them.
In a process of its own, neither can touch the engine.
"""

import contextlib
import importlib
import logging
import operator
import os
import shutil
import signal
import socket
import sys
import threading
import time
from concurrent.futures import Future
from pathlib import Path
from typing import Any, NoReturn

from .._board.place import serve
from .._disk.files import Write
from .._peer.place import PoolPlace
from .._peer.transport import LENDING, NAMESPACE
from .._runtime.messages import WorkerInfo
from .._runtime.rpc import Channel, Handlers, RemoteError
from .._runtime.runtime import Runtime
from .actor import WRITE_THREADS, Flusher
from .directory_actors import DirectoryActors
from .errors import last_lines
from .head import head_options, make_home
from .placement import Place

_LENDING_THREADS = 4
_START_THREADS = 8
_START_SECONDS = 60.0
_WATCH_SECONDS = 10.0
_REPORT_SECONDS = 1.0
_REMOVALS = 3
_REMOVAL_PAUSE_SECONDS = 0.1
_STDIN = 0
_STDERR = 2


class RayDriver:
    """The driver process's handle on each rank's actor.

    The channel's thread passes the engine's calls on to them, and a thread pool starts them.
    """

    def __init__(self, private: bool) -> None:
        """`private` says that this process starts its own Ray, which then has the same Python."""
        self._private = private
        self.joined: Future[Any] = Future()  # It gets the Ray module, once Ray has been joined.
        self._actors: dict[int, Any] = {}
        self._places: dict[int, Place] = {}

    def handlers(self) -> Handlers:
        """The calls that the engine can make."""
        runtime = Runtime()
        handlers = Handlers(
            write=self.write, open_writes=self.open_writes, open_transport=self.open_transport
        )
        starters = runtime.thread_pool("start-actor", _START_THREADS)
        handlers.add(starters.submit, start_actor=self._start_actor)
        DirectoryActors(self.joined, lambda: self._places[0]).add_to(handlers, runtime)
        pool = PoolPlace(self._key_value_store)
        handlers.add(operator.call, choose_pool=pool.choose_pool)
        serve(pool, runtime, handlers)
        return handlers

    def open_transport(self, rank: int, pool_id: str) -> Any:
        return self._actors[rank].open_transport.remote(pool_id).future()

    def open_writes(self, rank: int) -> Any:
        return self._actors[rank].open_writes.remote().future()

    def write(self, rank: int, job: Write) -> Any:
        return self._actors[rank].write.remote(job).future()

    def _key_value_store(self) -> Any:
        self.joined.result()
        return importlib.import_module("ray.experimental.internal_kv")

    def _start_actor(self, rank: int, info: WorkerInfo, name: str) -> int:
        """Replace a rank's actor with one beside its worker, and give that one's process id."""
        ray = self.joined.result()
        if old := self._actors.pop(rank, None):
            ray.kill(old)
        reason = "no node of the Ray cluster shares this worker's memory"
        for node in _nodes_near(ray, info):
            place = Place(node, None if self._private else info.python)
            actor = _new_flusher(ray, name, place)
            pid = None
            try:
                pid = ray.get(actor.connect.remote(info.arena_address), timeout=_START_SECONDS)
            except ray.exceptions.RayError as error:
                # The last line may say only that it never ran, and the one before it why.
                reason = last_lines(error, 2)
            if pid:
                self._actors[rank] = actor
                self._places[rank] = place
                return int(pid)
            ray.kill(actor)
        raise RemoteError(reason)


def _new_flusher(ray: Any, name: str, place: Place) -> Any:
    actor_class = ray.remote(concurrency_groups={LENDING: _LENDING_THREADS})(Flusher)
    options = place.actor_options()
    return actor_class.options(
        name=name, namespace=NAMESPACE, max_concurrency=WRITE_THREADS, **options
    ).remote()


def _nodes_near(ray: Any, info: WorkerInfo) -> list[str]:
    """The Ray nodes that may be on the worker's machine.

    Only an actor that reaches the worker's socket proves that its node is.
    """
    if info.ray_node:
        return [info.ray_node]
    hostname = info.machine.split()[0]
    nodes = [ray.get_runtime_context().get_node_id()]
    for node in ray.nodes():
        is_near = node["Alive"] and node["NodeManagerHostname"] == hostname
        if is_near and node["NodeID"] not in nodes:
            nodes.append(node["NodeID"])
    return nodes


def _leave(home: Path | None) -> NoReturn:
    """End this process and any Ray that it started, at once: there is no state worth a wait."""
    with contextlib.suppress(Exception):
        # Ray brings its own psutil. If Ray was never imported, there are no children.
        for child in sys.modules["psutil"].Process().children(recursive=True):
            with contextlib.suppress(Exception):
                child.kill()
    if home:
        for _ in range(_REMOVALS):  # A dying process can still add a file.
            shutil.rmtree(home, ignore_errors=True)
            time.sleep(_REMOVAL_PAUSE_SECONDS)
    if os.getpgrp() == os.getpid():
        os.killpg(0, signal.SIGKILL)
    os._exit(0)


def main(address: str) -> None:
    """Join the Ray at this address, or start a private one if it is empty. It never returns."""
    os.umask(0o077)
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    driver = RayDriver(private=not address)
    home = None
    connection = socket.socket(fileno=os.dup(_STDIN))
    # Ray's chatter stays out of the engine's log. What goes wrong gets there as a call's error.
    for stream in (_STDIN, _STDERR):
        os.dup2(os.open(os.devnull, os.O_RDWR), stream)
    channel = Channel(connection, driver.handlers())

    def leave_with_engine() -> None:
        channel.closed.result()
        _leave(home)

    # This needs a thread of its own, as joining a cluster that is not there can take minutes.
    threading.Thread(target=leave_with_engine, daemon=True).start()
    try:
        if not address:
            home = make_home()
        import ray

        options = head_options(home) if home else {"address": address}
        ray.init(**options, log_to_driver=False, logging_level=logging.ERROR)
        driver.joined.set_result(ray)
        _wait_for_loss_of_node(ray)
    except Exception as error:
        if not driver.joined.done():
            driver.joined.set_exception(RemoteError(f"Ray could not be joined: {error}"))
            time.sleep(_REPORT_SECONDS)  # This gives the reason time to reach the engine.
    _leave(home)


def _wait_for_loss_of_node(ray: Any) -> None:
    """Return when this driver's own node is gone, so that the engine starts a fresh driver."""
    own = ray.get_runtime_context().get_node_id()
    while any(node["NodeID"] == own and node["Alive"] for node in ray.nodes()):
        time.sleep(_WATCH_SECONDS)  # Ray has no public way to tell a driver of a lost node.


if __name__ == "__main__":
    main(sys.argv[1])
