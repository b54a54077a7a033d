"""Simulated time, threads and channels. Work runs one piece at a time, in a seeded order."""

import contextlib
import heapq
import itertools
import random
import threading
from collections import deque
from concurrent.futures import Future
from weakref import WeakValueDictionary

from msgspec import msgpack

from kvtier.tiering._runtime.rpc import Address, Call, Handlers, RemoteError, Reply
from kvtier.tiering._runtime.runtime import Runtime

# Mean delays in seconds. A step takes a few milliseconds, so each kind of work can be far ahead
# of the engine in one run and far behind in the next.
PACES = (0.00002, 0.0003, 0.002, 0.008, 0.03)


_FROZEN_SECONDS = 0.5
_AT_BUCKET = ("read", "lookup", "upload", "claim", "lease")


class _Killed(BaseException):
    pass


class World:
    def __init__(self, seed, paces=PACES, blocking=False):
        self.random = random.Random(f"order {seed}")
        self.now = 1000.0
        self.listeners = {}
        self.pausable = False  # Whether disk work must be able to stop in the middle of a call.
        self.blocking = blocking  # Whether it takes time to wait for the device.
        self.pooled = False  # Whether reads can wait for a peer.
        self.has_bucket = False  # Whether requests to a remote tier can take time.
        self.steady = False  # Whether each delay is its mean.
        self.running = None  # The piece of pool work that is running.
        self.caches = []  # Nobody may hold the lock of one of these while waiting.
        self.runtimes = WeakValueDictionary()  # The processes, by their names.
        self.names = (f"{number:016x}" for number in itertools.count())
        self.paces = {}
        self._choices = paces
        self._queue = []
        self._sleepers = {}
        self._order = itertools.count()

    def delay(self, kind):
        if kind not in self.paces:
            self.paces[kind] = self.random.choice(self._choices)
        return self.paces[kind] * (1 if self.steady else self.random.expovariate(1))

    def at(self, time, action):
        heapq.heappush(self._queue, (time, next(self._order), action))

    def wait(self, done, seconds):
        # A real thread that waited with the lock would stop the very work that it waits for.
        assert not any(cache.is_locked for cache in self.caches), "waiting with the ledger's lock"
        deadline, queue = self.now + seconds, self._queue
        while not done():
            if not queue or queue[0][0] > deadline:
                self.now = max(self.now, deadline)
                return False
            time, _, action = heapq.heappop(queue)
            self.now = max(self.now, time)
            action()
        return True

    def pass_time(self, seconds):
        self.wait(bool, seconds)

    def sleep_until(self, time, always=False):
        """Let other work run meanwhile, if the running piece has a thread to pause."""
        piece = self.running
        if (self.blocking or always) and piece and piece.can_pause and time > self.now:
            self._sleepers[piece] = None
            self.at(time, piece.run)
            piece.pause()
            del self._sleepers[piece]
        if piece and piece.killed:
            raise _Killed

    def block(self, future, seconds):
        """Pause the running piece until the future is done. Raises `TimeoutError`."""
        piece, waking = self.running, [True]

        def wake():
            if waking and waking.pop():
                piece.run()

        future.add_done_callback(lambda _: self.at(self.now, wake))
        if seconds is not None:
            self.at(self.now + seconds, wake)
        self._sleepers[piece] = None
        piece.pause()
        del self._sleepers[piece]
        if piece.killed:
            raise _Killed
        return future.result(0)

    def drop_work(self, runtimes):
        """Of these processes, or of all if no other engine is running."""
        for runtime in runtimes:
            runtime.is_dead = True
        while sleepers := [p for p in self._sleepers if p.pool.runtime.is_dead or not self.caches]:
            sleepers[0].killed = True
            sleepers[0].run()
        if not self.caches:
            self._queue.clear()
            self.listeners.clear()


class Piece:
    """A piece of work. One that may have to pause gets a thread, which runs only in its turn."""

    def __init__(self, pool, work):
        self.pool = pool
        self.outcome = Future()
        self.killed = False
        self._work = work
        self._ended = None
        self._turns = None

    def run(self):
        world = self.pool.world
        if self.pool.runtime.is_dead and not (self.killed and self._work):
            return
        outer, world.running = world.running, self
        at_disk = world.pausable and self.pool.name in ("read", "write")
        at_device = world.blocking and self.pool.name in ("read", "write", "load", "store")
        at_peer = world.pooled and self.pool.name in ("read", "fetch", "lend")
        at_bucket = self.pool.name == "collect" or (
            world.has_bucket and self.pool.name in _AT_BUCKET
        )
        if not self._turns and (at_disk or at_device or at_peer or at_bucket):
            self._turns = threading.Semaphore(0), threading.Semaphore(0)
            threading.Thread(target=self._on_thread, daemon=True).start()
        if self._turns:
            self._turns[0].release()
            self._turns[1].acquire()
        else:
            self._attempt()
        world.running = outer
        if self._ended and not self.pool.runtime.is_dead:
            self.pool.done()
            result, error = self._ended
            self.outcome.set_exception(error) if error else self.outcome.set_result(result)

    @property
    def can_pause(self):
        return self._turns is not None

    def pause(self):
        """Called from inside the work. It goes on at the next `run`."""
        self._turns[1].release()
        self._turns[0].acquire()

    def _attempt(self):
        try:
            self._ended = self._work(), None
        except Exception as error:
            self._ended = None, error
            if not isinstance(error, OSError | ValueError):
                self.pool.runtime.surprises.append(error)
        self._work = None

    def _on_thread(self):
        self._turns[0].acquire()
        with contextlib.suppress(_Killed):
            self._attempt()
        self._work = None
        self._turns[1].release()


class ThreadPool:
    """Work starts in order, on at most `threads` at once, and ends in any order."""

    def __init__(self, runtime, name, threads):
        self.runtime, self.world, self.name = runtime, runtime.world, name
        self._idle = threads
        self._waiting = deque()

    def submit(self, work):
        self._waiting.append(piece := Piece(self, work))
        self._start()
        return piece.outcome

    def done(self):
        self._idle += 1
        self._start()

    def _start(self):
        if self._idle and self._waiting:
            self._idle -= 1
            delay = self.world.delay((self.name, self.runtime.rank))
            self.world.at(self.world.now + delay, self._waiting.popleft().run)


class Connection:
    """One direction of a channel. Calls, and replies to the other direction's, keep their order."""

    def __init__(self, world, name, handlers, owner=None):
        self.back, self._owner = None, owner
        self._world, self._name, self._handlers = world, name, handlers
        self._last = 0.0

    def call(self, method, *args):
        reply = Future()

        def respond(outcome):
            self.back._send(Reply.of(0, outcome), lambda got: got.settle(reply))
            error = outcome.exception()
            if error and not isinstance(error, OSError | ValueError | RemoteError):
                self._world.at(0, lambda: _throw(error))

        def answer(call):
            self._handlers.answer(call).add_done_callback(respond)

        self._send(Call(0, method, args), answer)
        return reply

    def close(self):
        pass

    def _send(self, message, receive):
        world, packed = self._world, msgpack.encode(message)
        self._last = max(self._last, world.now + world.delay(self._name))

        def deliver():
            if not (self._owner and self._owner.is_dead):
                receive(msgpack.decode(packed, type=type(message)))

        world.at(self._last, deliver)


class Process:
    """A helper process, and its parent's connection to it."""

    def __init__(self, parent, serve, arguments):
        world = parent.world
        self.runtime = SimulatedRuntime(world, "helper", parent.surprises)
        self.is_frozen = False  # It begins no call, until it is killed.
        serve(self.runtime, handlers := Handlers(), *arguments)
        self._connection = Connection(world, "to helper", handlers, self.runtime)
        self._connection.back = Connection(world, "from helper", None, self.runtime)
        self._replies = []

    def call(self, method, *args):
        is_deaf = self.is_frozen or self.runtime.is_dead
        reply = Future() if is_deaf else self._connection.call(method, *args)
        self._replies = [each for each in (*self._replies, reply) if not each.done()]
        if self.runtime.is_dead:
            self.close()
        return reply

    def close(self):
        self.runtime.is_dead = True
        while self._replies:
            if not (reply := self._replies.pop()).done():
                reply.set_exception(RemoteError("the other process is gone", "gone"))


class SimulatedRuntime(Runtime):
    def __init__(self, world, rank, surprises):
        """`rank` is None in the scheduler. Errors that no disk explains go to `surprises`."""
        super().__init__()
        self.world, self.rank, self.surprises = world, rank, surprises
        self.is_dead = False
        self.name = next(world.names)
        self.is_frozen = False  # Its background work stands still.
        world.runtimes[self.name] = self

    def has_ended(self, machine, name):
        other = self.world.runtimes.get(name)
        return machine == self.machine and (other is None or other.is_dead)

    def now(self):
        return self.world.now

    def thread_pool(self, name, threads):
        return ThreadPool(self, name, threads)

    def repeat(self, name, tick):
        world, due = self.world, None

        def plan(time):
            nonlocal due
            if due is None or time < due:
                due = time
                world.at(time, lambda: fire(time))

        def fire(time):
            nonlocal due
            if time == due and not self.is_dead:
                due = None
                plan((_FROZEN_SECONDS if self.is_frozen else tick()) + world.now)

        plan(world.now)
        # A dead process's tasks end when the collector finds them, which must not draw a delay.
        return lambda: self.is_dead or plan(world.now + world.delay(name) / 4)

    def wait(self, done, seconds):
        return self.world.wait(done, seconds)

    def wait_for(self, future, seconds):
        return self.world.wait(future.done, seconds)

    def result(self, future, seconds=None):
        return self.world.block(future, seconds)

    def listen(self, handlers, linked, host=None):
        name = str(len(self.world.listeners))
        self.world.listeners[name] = handlers, linked
        return Address(name, None, b"")

    def start_process(self, serve, *arguments):
        self.process = Process(self, serve, arguments)
        return self.process

    def take_commands(self, handlers):
        self.commands = Connection(self.world, "commands", handlers)
        self.commands.back = Connection(self.world, "answers", None)

    def connect(self, address, handlers):
        theirs, linked = self.world.listeners[address.host]
        there = Connection(self.world, ("to", address.host), theirs, self)
        there.back = Connection(self.world, ("from", address.host), handlers, self)
        there.back.back = there
        linked(there.back)
        return there


def _throw(error):
    raise error
