"""Ray, as far as kvtier can tell. The actors' own code runs, in simulated processes."""

import contextlib
import copy
import operator
import os
from collections import defaultdict
from concurrent.futures import Future
from functools import partial
from types import SimpleNamespace
from unittest import mock

from kvtier.tiering import _build
from kvtier.tiering._board.place import PlaceCalls
from kvtier.tiering._peer import transport
from kvtier.tiering._peer.directory import Directory
from kvtier.tiering._peer.place import PoolPlace
from kvtier.tiering._ray import actor as actor_module
from kvtier.tiering._runtime.rpc import Handlers, RemoteError
from kvtier.tiering._runtime.typed_calls import handlers_of
from kvtier.tiering._worker import worker as worker_module
from kvtier.tiering._worker.sharing import Sharing

from .world import Connection, SimulatedRuntime

_PARCELS_KEPT = 64


class RayError(Exception):
    pass


class Actor(SimulatedRuntime):
    """A process that can freeze, thaw and die. Work that it has begun runs to its end first."""

    def __init__(self, cluster, rank):
        super().__init__(cluster.world, rank, cluster.surprises)
        self.flusher = actor_module.Flusher()
        self.gone = Future()
        self.frozen = self.dead = False
        self._held = []
        self._unanswered = {}
        self._running = 0
        self._threads = {name: self.thread_pool(name, 4) for name in ("write", "lend", "call")}

    def thread_pool(self, name, threads):
        return SimpleNamespace(submit=partial(self._submit, super().thread_pool(name, threads)))

    def call(self, threads, method, *args):
        def work():
            with mock.patch.object(actor_module, "Runtime", lambda: self):
                return getattr(self.flusher, method)(*args)

        plain = partial(getattr(self.flusher, method), *args)
        return self._threads[threads].submit(work if threads == "call" else plain)

    def take(self, shared):
        files = shared.files
        own = files._replace(descriptors=list(map(os.dup, files.descriptors)), owner=None)
        self.flusher._take(
            shared._replace(files=own._replace(header=files.header.ljust(120, b"\0")))
        )

    def thaw(self):
        self.frozen = False
        while self._held:
            self._held.pop(0)()

    def kill(self):
        self.dead = True
        self._end_if_idle()

    def _submit(self, threads, work):
        def attempt():
            if self.frozen:
                self._held.append(partial(threads.submit, attempt))
            elif not self.dead:
                self._running += 1
                try:
                    settle = partial(reply.set_result, work())
                except (OSError, RemoteError) as error:
                    settle = partial(reply.set_exception, error)
                self._running -= 1
                self.world.at(self.world.now, lambda: self._unanswered.pop(reply, 0) and settle())
            self._end_if_idle()

        reply = Future()
        self._unanswered[reply] = True
        threads.submit(attempt)
        return reply

    def _end_if_idle(self):
        def end():
            while self._unanswered:
                self._unanswered.popitem()[0].set_exception(RemoteError("its actor died", "gone"))
            if not self.gone.done():
                self.gone.set_result(None)

        if self.dead and not self._running:
            self.world.at(self.world.now + self.world.delay("death"), end)


class _Sharing(Sharing):
    """A worker's end of its actor's socket."""

    def __init__(self, cluster):
        super().__init__()
        self.guests = []
        cluster.workers[self.address.host] = self

    def offer(self, shared):
        super().offer(shared)
        for guest in self.guests:
            guest.take(shared)

    def flushers_gone(self):
        self.guests = guests = [guest for guest in self.guests if not guest.gone.done()]
        done = Future()

        def look(_=None):
            if all(guest.gone.done() for guest in guests) and not done.done():
                done.set_result(None)

        for guest in guests:
            guest.gone.add_done_callback(look)
        look()
        return done

    def end_flushers(self):
        for guest in self.guests:
            guest.kill()
        return self.flushers_gone()


class _Driver:
    """An engine's launcher, and the driver process behind it."""

    def __init__(self, cluster, address):
        self._cluster = cluster
        self._actors = {}
        self._names = {}
        handlers = Handlers(
            start_actor=self._start_actor,
            write=self._write,
            open_writes=lambda rank: self._actors[rank].call("call", "open_writes"),
            open_transport=lambda rank, pool: self._actors[rank].call(
                "call", "open_transport", pool
            ),
            open_partition=self._names.__setitem__,
        )
        pool = PoolPlace(lambda: cluster.head)
        handlers.add(operator.call, choose_pool=pool.choose_pool, **handlers_of(PlaceCalls(pool)))
        for method in ("tell", "find"):
            handlers.add(operator.call, **{method: partial(self._ask_directory, method)})
        self._connection = Connection(cluster.world, "to the driver", handlers)
        self._connection.back = Connection(cluster.world, "from the driver", Handlers())

    def driver(self):
        return self._connection

    def close(self):
        pass

    stop_driver = close

    def _start_actor(self, rank, info: worker_module.WorkerInfo, name):
        worker = self._cluster.workers[info.arena_address.host]
        self._actors[rank] = self._cluster.actors[name] = actor = Actor(self._cluster, rank)
        actor.flusher._worker = worker.address
        actor.take(worker._shared)
        worker.guests.append(actor)
        return len(self._cluster.actors)

    def _write(self, rank, job: actor_module.Write):
        self._cluster.relayed_writes += 1
        return self._actors[rank].call("write", "write", job)

    def _ask_directory(self, method, partition, *args):
        cluster = self._cluster
        name = (self._names[partition], partition)
        if name not in cluster.partitions:
            with mock.patch("threading.Thread"):  # Its own thread keeps real time.
                cluster.partitions[name] = Directory()
        if cluster.directory_is_frozen:
            return Future()
        return getattr(cluster.partitions[name], method)(*args)


class Head:
    """It stands in for Ray's module `internal_kv`."""

    def __init__(self):
        self.is_down = False
        self._spaces = defaultdict(dict)

    def _internal_kv_get(self, key, namespace):
        return self._space(namespace).get(key)

    def _internal_kv_put(self, key, value, namespace):
        self._space(namespace)[key] = value

    def _internal_kv_del(self, key, namespace):
        self._space(namespace).pop(key, None)

    def _internal_kv_list(self, prefix, namespace):
        return [key.encode() for key in self._space(namespace) if key.startswith(prefix)]

    def _space(self, namespace):
        if self.is_down:
            raise ConnectionError("Ray's head does not answer")
        return self._spaces[namespace]


class Cluster:
    """It stands in for the `ray` module too."""

    exceptions = SimpleNamespace(RayError=RayError)

    def __init__(self, world):
        self.world = world
        self.surprises = []
        self.workers = {}
        self.actors = {}
        self.partitions = {}
        self.head = Head()
        self.object_store = []  # Ray never clears it.
        self.directory_is_frozen = False
        self.relayed_writes = 0
        self.in_transit = lambda parcel: None  # It may damage what a peer has sent.

    @contextlib.contextmanager
    def installed(self):
        with (
            mock.patch.object(_build, "RayLauncher", partial(_Driver, self)),
            mock.patch.object(worker_module, "Sharing", partial(_Sharing, self)),
            mock.patch.multiple(transport, _ray=lambda: self, _actor=self._handle),
        ):
            yield

    @property
    def alive(self):
        return [actor for actor in self.actors.values() if not actor.dead]

    def thaw(self):
        for actor in self.actors.values():
            actor.thaw()

    def put(self, parcel):
        parcel = copy.deepcopy(parcel)
        self.in_transit(parcel)
        self.object_store = [*self.object_store[-_PARCELS_KEPT:], parcel]
        return parcel

    def get(self, reference, timeout):
        try:
            is_call = isinstance(reference, Future)
            return self.world.block(reference, timeout) if is_call else reference
        except (OSError, RemoteError) as error:
            raise RayError from error

    def _handle(self, name):
        remote = SimpleNamespace(remote=partial(self.actors[name].call, "lend", "send"))
        return SimpleNamespace(send=SimpleNamespace(options=lambda **_: remote))
