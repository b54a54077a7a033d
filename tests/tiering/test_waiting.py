"""The task loop's conditions, semaphores and retries, and the thread pool."""

import math
import threading
from concurrent.futures import Future

import pytest

from kvtier.tiering._runtime import Runtime, threads
from kvtier.tiering._runtime.receipts import Receipt, problems_in
from kvtier.tiering._runtime.retries import Backoff, Breaker
from kvtier.tiering._runtime.stats import Stats
from kvtier.tiering._runtime.tasks import TaskLoop
from kvtier.tiering._runtime.waiting import Condition, Semaphore, Wait
from tests.rig.world import SimulatedRuntime, World
from tests.stores import eventually


@pytest.fixture
def world():
    return World(0, paces=(0.0001,))


@pytest.fixture
def tasks(world):
    runtime = SimulatedRuntime(world, None, [])
    return TaskLoop(runtime, threading.RLock(), Stats(runtime.now))


def test_a_condition_wakes_each_waiter_whose_test_passes(world, tasks):
    changed, level = Condition(), [0]
    low, high = (tasks.submit(changed.until(lambda n=n: level[0] >= n)) for n in (1, 2))
    late = tasks.submit(changed.until(lambda: level[0] >= 3, tasks.deadline(100)))
    level[0] = 1
    world.pass_time(20)
    assert not low.done(), "it polled"
    changed.notify()
    world.pass_time(1)
    assert low.result(0) and not high.done()
    level[0] = 2
    changed.retest()
    world.pass_time(100)
    assert high.result(0) and late.result(0) is False
    assert not changed._tests


def test_an_error_in_a_test_is_raised_in_its_own_task(world, tasks):
    divisors = [1]
    waiter = tasks.submit(tasks.changed.until(lambda: 1 / divisors[0] > 1))
    divisors[0] = 0
    tasks.changed.notify()
    world.pass_time(1)
    assert isinstance(waiter.exception(0), ZeroDivisionError)


def test_a_semaphore_admits_in_order_and_skips_those_who_gave_up(world, tasks):
    turn, order = Semaphore(), []

    def work(name, patience):
        if (yield from turn.acquire(tasks.deadline(patience))):
            order.append(name)
            yield Wait(seconds=2)
            turn.release()

    done = tasks.submit(
        tasks.gather(work(*each) for each in zip("abcd", (9, 9, 1, 9), strict=True))
    )
    assert world.wait(done.done, 10)
    assert order == ["a", "b", "d"] and tasks.submit(turn.acquire()).result(0)


def test_a_breaker_needs_both_its_strikes_and_its_time_and_then_backs_off(world):
    breaker = Breaker(lambda: world.now, Backoff(5, 12), strikes=3, failing_seconds=1)
    assert [breaker.failed() for _ in range(5)] == [None] * 5
    world.pass_time(1)
    assert breaker.failed() == breaker.seconds_aside == 5
    assert [breaker.trip() for _ in range(3)] == [10, 12, 12]
    breaker.worked()
    assert breaker.trip() == 5


def test_a_receipt_with_an_empty_problem_is_not_clean():
    assert problems_in([Receipt("a", 1, "block", None)]) is None
    assert problems_in([Receipt("a", 1, "block", None), Receipt("b", 0, "block", "")])


def test_a_pool_has_threads_only_while_it_needs_them(monkeypatch):
    def running():
        return sum(thread.name == "kvtier-counted" for thread in threading.enumerate())

    monkeypatch.setattr(threads, "IDLE_SECONDS", 0.05)
    pool, all_four = threads.ThreadPool("counted", 4), threading.Barrier(4)
    assert running() == 0
    for _ in range(2):
        jobs = [pool.submit(lambda: (all_four.wait(30), running())[1]) for _ in range(8)]
        assert max(job.result(60) for job in jobs) == 4
        eventually(lambda: running() == 1)
    pool.close()
    eventually(lambda: running() == 0)


def test_a_pool_of_one_keeps_its_order_and_its_thread(monkeypatch):
    monkeypatch.setattr(threads, "IDLE_SECONDS", 0)
    pool, seen = threads.ThreadPool("serial", 1), []
    for number in range(200):
        job = pool.submit(lambda n=number: seen.append((n, threading.current_thread())))
        if number % 50 == 49:
            job.result(60)
    pool.close()
    assert [number for number, _ in seen] == list(range(200))
    assert len({thread for _, thread in seen}) == 1


@pytest.mark.parametrize(
    "end",
    [lambda f: f.set_result(1), lambda f: f.set_exception(TimeoutError()), Future.cancel],
    ids=["a result", "an error", "a cancellation"],
)
def test_a_thread_waits_for_a_future_however_that_ends(end):
    runtime = Runtime()
    future = Future()
    assert not runtime.wait_for(future, 0.01)
    threading.Timer(0.01, end, [future]).start()
    assert runtime.wait_for(future, math.inf)
