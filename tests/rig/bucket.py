"""A real `file://` bucket on simulated time, which can fail, crawl, freeze and be damaged."""

import contextlib
import os
from collections import Counter
from concurrent.futures import Future
from functools import partial
from types import SimpleNamespace
from unittest import mock

from kvtier.tiering._board.place import BOARD_FOLDER
from kvtier.tiering._remote import bucket, layout
from kvtier.tiering._remote.collection import claims, expiry, first_release, survey
from kvtier.tiering._remote.errors import BucketError
from kvtier.tiering._runtime import side_by_side

_SMALL_FOLDERS = {"catalog", "claims", "collections", "notes", "sizes"}
FAULTS = ("throttled", "expired", "flaky", "gone", "slow", "frozen")
STRAGGLERS = 0.05
_LATE_SECONDS = 40
_ERRORS = {"throttled": "503 (SlowDown)", "expired": "400 (ExpiredToken)", "flaky": "500"}


class Bucket:
    def __init__(self, world):
        self.fault = None
        self.latency = 0.0
        self.straggling = 0.0  # If set, the latency of a share of the requests.
        self.requests = Counter()
        self.read_seconds = 0.0  # What a load's request takes on top.
        self.list_seconds = 0.0  # The same for a listing of the whole bucket.
        self.skew = 0.0  # How far the server's clock is ahead.
        self.late_writes = 0  # With the fault "late", a write gets no answer and lands later.
        self._landed = 0
        self.refuses = lambda name, path: False
        self._world = world

    @property
    def is_landing(self):
        return self._landed < self.late_writes

    @staticmethod
    def objects(folder):
        return sorted(folder.glob("bucket/*/*/*/*/*"))

    @staticmethod
    def size(folder):
        return sum(path.stat().st_size for path in folder.glob("bucket/**/*") if path.is_file())

    @contextlib.contextmanager
    def installed(self, folder, span):
        (folder / "bucket").mkdir(exist_ok=True)
        (folder / "key").write_text("5e" * 32)
        self._world.has_bucket = True
        with contextlib.ExitStack() as patches:
            for name in ("read", "write", "list", "folders", "delete"):
                method = getattr(bucket.Bucket, name)
                wrapped = method if hasattr(method, "wrapped") else self._wrap(name, method)
                patches.enter_context(mock.patch.object(bucket.Bucket, name, wrapped))
            patches.enter_context(mock.patch.object(layout, "LEAST_SPAN", span))
            clock = SimpleNamespace(time=lambda: self._world.now)
            for module in (claims, expiry, first_release, survey):
                patches.enter_context(mock.patch.object(module, "time", clock))
            names = SimpleNamespace(token_hex=lambda _: next(self._world.names))
            patches.enter_context(mock.patch.object(claims, "secrets", names))
            inline = SimpleNamespace(submit=_at_once, close=lambda: None)
            patches.enter_context(mock.patch.object(side_by_side, "ThreadPool", lambda *_: inline))
            yield

    def _wrap(self, name, method):
        def request(real, *args):
            is_for_board = bool(args) and BOARD_FOLDER in str(args[0])
            self.requests["board" if is_for_board else name] += 1
            folder = "".join(args[:1]) if name == "list" else None
            is_whole = folder is not None and "/" not in folder and folder not in _SMALL_FOLDERS
            self.requests["whole listing"] += is_whole
            self._travel(self.list_seconds if is_whole else 0.0)
            if args and self.refuses(name, args[0]):
                raise BucketError("the server answered 507")
            if self.fault == "late" and name == "write" and "-span-" in args[0]:
                self._land_later(partial(method, real, args[0], bytes(args[1])))
            result = method(real, *args)
            if name == "write":
                os.utime(real.store._tree.root / args[0], (self._world.now + self.skew,) * 2)
            return iter(sorted(result)) if name == "list" else result

        request.wrapped = method
        return request

    def _land_later(self, write):
        def land():
            write()
            self._landed += 1

        self.late_writes += 1
        self._world.at(self._world.now + _LATE_SECONDS, land)
        raise BucketError("the server did not answer in time", is_answered=False)

    def _travel(self, extra):
        world = self._world
        fault = self.fault
        is_straggler = self.straggling and world.random.random() < STRAGGLERS
        usual = self.straggling if is_straggler else self.latency
        seconds = {"slow": 0.7, "frozen": 10.0}.get(fault, usual) + extra
        if world.running and world.running.pool.name == "read":
            seconds += self.read_seconds
        if seconds and world.running and world.running.can_pause:
            world.sleep_until(world.now + seconds, always=True)
        if fault in ("gone", "frozen"):
            raise BucketError("the server did not answer")
        if fault in _ERRORS and (fault != "flaky" or world.random.random() < 0.3):
            raise BucketError(f"the server answered {_ERRORS[fault]}", fault == "expired")


def _at_once(work):
    """Real threads would run outside simulated time."""
    outcome = Future()
    outcome.set_result(work())
    return outcome


def _change(change, path, objects, random):
    path.write_bytes(change(path.read_bytes(), random))


def _flipped(content, random):
    at = random.randrange(len(content) or 1)
    return content[:at] + bytes(byte ^ 4 for byte in content[at : at + 1]) + content[at + 1 :]


def swap(path, objects, random):
    path.write_bytes(random.choice(objects).read_bytes())


def delete(path, objects, random):
    path.unlink()


flip = partial(_change, _flipped)
shorten = partial(_change, lambda content, random: content[: random.randrange(len(content) or 1)])
newer = partial(_change, lambda content, random: content[:6] + b"\2\0" + content[8:])
DAMAGE = (flip, shorten, newer, swap, delete)
