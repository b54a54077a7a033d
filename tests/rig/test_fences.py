"""The order of copies on streams that do nothing until they must. There is a test for each fence.

Memory is one word a block here. test_planted.py shows that each fails without its fence.
"""

from types import SimpleNamespace

from kvtier.tiering._jobs import Load, Moves, Reads, Step, Store
from kvtier.tiering._transfers import Transfers

from .streams import LazyStream

ONE_BLOCK = Moves([0], [1], [0])
STORE = Store(1, 0, ONE_BLOCK)
LOAD = Load("request", ONE_BLOCK, Reads(0, [], [], [], []))


class Device:
    def __init__(self):
        self.block, self.row, self.acknowledged = "old", "empty", []
        self.stores, self.loads, self.model = LazyStream(), LazyStream(), LazyStream()
        self.watching = []
        watcher = SimpleNamespace(submit=self.watching.append)
        self.transfers = Transfers(self, watcher, lambda *_: self.acknowledged.append(self.row))

    def compute(self):
        return self.model

    def store(self, moves):
        self.stores.put(lambda: setattr(self, "row", self.block))

    def write(self, stream, value):
        stream.put(lambda: setattr(self, "block", value))

    def step(self, block_host=False, **work):
        empty = Step(1, [], [], [], [], [])
        self.transfers.begin_step(empty._replace(**work), block_host)


def test_store_after_compute():
    device = Device()
    device.write(device.model, "computed")
    device.step(stores=[STORE])
    device.stores.synchronize()
    assert device.row == "computed"


def test_compute_after_store():
    device = Device()
    device.step(stores=[STORE], before_compute=[1])
    device.write(device.model, "new")
    device.model.synchronize()
    device.stores.synchronize()
    assert (device.row, device.block) == ("old", "new")


def test_other_writers_after_store():
    device = Device()
    device.step(stores=[STORE], before_compute=[1], block_host=True)
    device.block = "written by a network card"
    device.stores.synchronize()
    assert device.row == "old"


def test_load_after_compute():
    device = Device()
    device.write(device.model, "a finished request's")
    device.step(loads=[LOAD])
    device.write(device.loads, "loaded")
    device.loads.synchronize()
    device.model.synchronize()
    assert device.block == "loaded"


def test_load_after_store():
    device = Device()
    device.step(stores=[STORE], before_loads=[1], loads=[LOAD])
    device.write(device.loads, "loaded")
    device.loads.synchronize()
    device.stores.synchronize()
    assert (device.row, device.block) == ("old", "loaded")


def test_release_after_store():
    device = Device()
    device.transfers.store_from_channel(STORE)
    device.transfers.refuse("asleep")
    device.block = "unmapped"
    device.stores.synchronize()
    assert device.row == "old"


def test_acknowledge_after_store():
    device = Device()
    device.transfers.store_from_channel(STORE)
    device.watching.pop()()
    assert device.acknowledged == ["old"]
