"""The order of copies on streams that do nothing until they must. There is a test for each fence.

Memory is one word a block here. test_planted.py shows that each fails without its fence.
"""

import threading
from types import SimpleNamespace

from kvtier.tiering._runtime.messages import Load, Moves, Step, Store
from kvtier.tiering._worker.loader import Loader
from kvtier.tiering._worker.stores import Stores

from .streams import LazyStream
from .world import SimulatedRuntime, World

ONE_BLOCK = Moves([0], [1], [0])
STORE = Store(1, 0, ONE_BLOCK)
LOAD = Load("request", ONE_BLOCK)


class Device:
    """Its threads' work waits in `storing` and `loading` until a test runs it."""

    def __init__(self):
        self.block, self.buffer, self.acknowledged = "old", "empty", []
        self.model, self.streams = LazyStream(), []
        self.storing, self.loading = [], []
        self.on_submit = lambda: None
        thread = SimpleNamespace(submit=self.storing.append)
        self.stores = Stores(self, thread, lambda *_: self.acknowledged.append(self.buffer))
        self.world = World(0)
        runtime = SimulatedRuntime(self.world, 0, [])
        runtime.thread_pool = lambda *_: SimpleNamespace(submit=self.loading.append)
        self.loader = Loader(runtime, self, 1)

    def compute(self):
        return self.model

    def new_stream(self):
        self.streams.append(LazyStream())
        return self.streams[-1]

    def store(self, moves, stream):
        stream.put(lambda: setattr(self, "buffer", self.block))
        self.on_submit()

    def load(self, moves, stream):
        self.write(stream, "loaded")
        self.on_submit()

    def clear_rest(self, moves):
        pass

    def write(self, stream, value):
        stream.put(lambda: setattr(self, "block", value))

    def step(self, block_host=False, refusal=None, **work):
        step = Step(1, [], [], [], [], [])._replace(**work)
        fences = self.stores.begin_step(step, block_host)
        for load in step.loads:
            self.loader.start(load, fences, step.number, refusal)

    def finish(self):
        for work in (*self.loading, *self.storing):
            work()
        for stream in (*self.streams, self.model):
            stream.synchronize()
        return self.buffer, self.block


def test_store_after_compute():
    device = Device()
    device.write(device.model, "computed")
    device.step(stores=[STORE])
    assert device.finish() == ("computed", "computed")


def test_compute_after_store():
    device = Device()
    device.step(stores=[STORE], before_compute=[1])
    device.write(device.model, "new")
    device.model.synchronize()
    assert device.finish() == ("old", "new")


def test_other_writers_after_store():
    device = Device()
    device.step(stores=[STORE], before_compute=[1], block_host=True)
    device.block = "written by a network card"
    assert device.finish()[0] == "old"


def test_load_after_compute():
    device = Device()
    device.write(device.model, "a finished request's")
    device.step(loads=[LOAD])
    assert device.finish()[1] == "loaded"


def test_load_after_store():
    device = Device()
    device.step(stores=[STORE], before_loads=[1], loads=[LOAD])
    assert device.finish() == ("old", "loaded")


def test_reuse_buffers_after_load():
    device = Device()
    device.step(loads=[LOAD])
    device.loading.pop()()
    assert device.loader.results() and device.block == "loaded"


def test_report_after_load():
    device, reports = Device(), []

    def run_out_of_time():
        device.world.pass_time(100)
        reports.extend(device.loader.results())

    device.on_submit = run_out_of_time
    device.step(loads=[LOAD])
    device.finish()
    assert not reports and device.loader.results()[0].failures


def test_report_after_store():
    device = Device()
    device.step(stores=[STORE], before_loads=[1], loads=[LOAD], refusal="it fails at once")
    assert not device.loader.results()
    device.finish()
    assert device.loader.results()[0].failures


def test_release_after_store():
    device = Device()
    device.stores.store_from_channel(STORE)
    device.stores.refuse("asleep")
    device.block = "unmapped"
    assert device.finish()[0] == "old"


def test_acknowledge_after_store():
    device = Device()
    device.stores.store_from_channel(STORE)
    device.storing.pop()()
    assert device.acknowledged == ["old"]


def test_a_load_waits_for_no_store_of_other_blocks():
    device = Device()
    other = Store(1, 0, Moves([0], [2], [1]))
    device.step(stores=[other], before_loads=[1], loads=[LOAD])
    device.loading.pop()()
    assert device.loader.results() and device.buffer == "empty"


def test_a_step_does_not_wait_for_copies_that_are_being_submitted():
    device, inside, stepped = Device(), threading.Semaphore(0), threading.Event()
    in_time = []
    device.on_submit = lambda: (inside.release(), in_time.append(stepped.wait(20)))
    device.stores.store_from_channel(Store(1, 0, Moves([0], [2], [1])))
    device.step(loads=[LOAD])
    threads = [threading.Thread(target=work) for work in (*device.storing, *device.loading)]
    for thread in threads:
        thread.start()
        inside.acquire()
    device.step(stores=[Store(2, 0, Moves([0], [3], [2]))], loads=[LOAD._replace(request="next")])
    device.world.pass_time(100)  # So that the look at the results also ends the loads.
    device.loader.results()
    stepped.set()
    for thread in threads:
        thread.join()
    assert in_time == [True, True]
