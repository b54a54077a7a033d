import asyncio
import random
from contextlib import AsyncExitStack, asynccontextmanager

import pytest

from kvtier.events import EnginePool, Lease, Match, PoolClosedError
from kvtier.events._scoring import choose, score

from .support import ToyCache, prompt


def run(main):
    asyncio.run(asyncio.wait_for(main(), 20))


async def until(condition):
    while not condition():
        await asyncio.sleep(0.005)


@pytest.fixture
def engines(publish):
    """Both hold prompt 1, `a` in the slower tier. Only `a` holds prompt 2."""
    a, b = ToyCache(), ToyCache()
    a.put(1, ("disk",))
    a.put(2)
    b.put(1)
    return {"a": publish(a, heartbeat_s=0.05), "b": publish(b, heartbeat_s=0.05)}


@asynccontextmanager
async def ready_pool(engines, **options):
    async with EnginePool({name: e.address for name, e in engines.items()}, **options) as pool:
        await until(lambda: all(pool.index.blocks(name)["gpu"] for name in engines))
        yield pool


async def borrow(pool, tokens, log=None):
    async with pool.acquire(tokens) as lease:
        if log is not None:
            log.append(tokens)
        await asyncio.sleep(0)
        return lease


def test_scores_weigh_match_tier_and_load():
    matches = [Match(gpu=90), Match(cpu=90), Match(disk=90), Match(gpu=30), Match()]
    scores = [score(match, 100, 0) for match in matches]
    assert scores == sorted(set(scores), reverse=True)
    assert score(Match(gpu=30), 100, 0.5) < score(Match(), 100, 0)
    assert score(Match(), 0, 0) == 0
    assert (choose([0, 0.05]), choose([0, 0.5])) == (0, 1)


def test_the_best_match_wins_and_ties_take_turns(engines):
    async def main():
        async with ready_pool(engines) as pool:
            assert await borrow(pool, prompt(1)) == Lease("b", Match(gpu=12))
            assert await borrow(pool, prompt(2)) == Lease("a", Match(gpu=12))
            assert [(await borrow(pool, prompt(3))).engine for _ in range(4)] == list("baba")
            async with pool.acquire(prompt(2), salt="other") as lease:
                assert lease.match.tokens == 0

    run(main)


def test_full_engines_make_callers_wait_in_order(engines):
    async def main():
        async with ready_pool(engines, limit={"a": 1, "b": 2}) as pool, AsyncExitStack() as held:
            for _ in range(3):
                await held.enter_async_context(pool.acquire(prompt(2)))
            assert pool.in_flight() == {"a": 1, "b": 2}
            log = []
            waiters = [asyncio.create_task(borrow(pool, [i], log)) for i in range(8)]
            await asyncio.sleep(0.01)
            assert log == []
            await held.aclose()
            await borrow(pool, [8], log)
            await asyncio.gather(*waiters)
            assert log == [[i] for i in range(9)]

    run(main)


def test_cancellation_at_any_moment_leaks_no_slot(engines):
    async def main():
        rng, tasks = random.Random(0), []
        async with ready_pool(engines, limit=1) as pool:
            for _ in range(600):
                tasks += [asyncio.create_task(borrow(pool, [1])) for _ in range(rng.randrange(4))]
                if pending := [task for task in tasks[-12:] if not task.done()]:
                    rng.choice(pending).cancel()
                await asyncio.sleep(0)
                assert max(pool.in_flight().values()) <= 1
            results = await asyncio.gather(*tasks, return_exceptions=True)
            assert {type(result) for result in results} == {Lease, asyncio.CancelledError}
            assert pool.in_flight() == {"a": 0, "b": 0}

    run(main)


def test_a_bad_prompt_fails_only_its_caller(engines):
    async def main():
        async with ready_pool(engines, limit=1) as pool:
            prompts = [[1], [2], [[0]] * 9, [3]]
            results = await asyncio.gather(
                *(borrow(pool, tokens) for tokens in prompts), return_exceptions=True
            )
            assert [type(result) for result in results] == [Lease, Lease, TypeError, Lease]

    run(main)


def test_silent_engines_are_skipped_until_they_return(engines, publish):
    async def main():
        async with ready_pool(engines) as pool:
            engines["a"].close()
            await until(lambda: "a" not in pool.in_flight())
            assert (await borrow(pool, prompt(2))).engine == "b"
            engines["b"].close()
            await until(lambda: not pool.in_flight())
            waiter = asyncio.create_task(borrow(pool, prompt(2)))
            await asyncio.sleep(0.01)
            publish(ToyCache(), engines["a"].address)
            assert await waiter == Lease("a", Match())

    run(main)


def test_closing_refuses_wakes_and_drains(engines):
    async def main():
        async with ready_pool(engines, limit=1) as pool:
            async with pool.acquire([1]), pool.acquire([2]):
                waiter = asyncio.create_task(borrow(pool, [3]))
                await asyncio.sleep(0)
                closing = asyncio.create_task(pool.close())
                for caller in waiter, borrow(pool, [4]):
                    with pytest.raises(PoolClosedError):
                        await caller
                await asyncio.sleep(0.02)
                assert not closing.done()
            await closing

    run(main)


@pytest.mark.parametrize("limit", [0, {"a": 1}, {"a": 1, "b": 0}])
def test_bad_limits_are_refused(engines, limit):
    with pytest.raises(ValueError, match="limit"):
        EnginePool({name: engine.address for name, engine in engines.items()}, limit=limit)


def test_engines_come_and_go_while_it_runs(engines):
    async def main():
        async with EnginePool({}, limit=1) as pool:
            waiting = asyncio.create_task(borrow(pool, prompt(1)))
            pool.add("a", engines["a"].address)
            assert (await waiting).engine == "a"
            with pytest.raises(ValueError, match="already has"):
                pool.add("a", engines["b"].address)
            async with pool.acquire(prompt(2)):
                pool.remove("a")
                pool.add("a", engines["b"].address)  # The same name, at a new address.
                await until(lambda: pool.index.blocks("a")["gpu"])
                assert await borrow(pool, prompt(2)) == Lease("a", Match())
            assert pool.in_flight() == {"a": 0}
            pool.remove("a")
            assert not pool.in_flight() and not pool.index.match(prompt(1))

    run(main)


def test_a_failed_engine_rests_and_then_gets_requests_again(engines):
    async def main():
        async with ready_pool(engines) as pool:
            pool.mark_failed("b", 60)
            assert (await borrow(pool, prompt(1))).engine == "a"
            pool.mark_failed("a", 0.05)
            assert not pool.in_flight()
            assert (await borrow(pool, prompt(1))).engine == "a"

    run(main)


def test_a_caller_that_excludes_the_free_engine_holds_up_nobody(engines):
    async def elsewhere(pool):
        async with pool.acquire(prompt(2), exclude={"a"}) as lease:
            return lease.engine

    async def main():
        async with ready_pool(engines, limit=1) as pool:
            async with pool.acquire(prompt(1)):
                waiting = asyncio.create_task(elsewhere(pool))
                await asyncio.sleep(0)
                assert (await borrow(pool, prompt(1))).engine == "a" and not waiting.done()
            assert await waiting == "b"

    run(main)


def test_a_stopping_engine_gets_no_requests_until_it_restarts(engines, publish):
    async def main():
        async with ready_pool(engines) as pool:
            engines["b"].announce_stop()
            await until(lambda: list(pool.in_flight()) == ["a"])
            assert (await borrow(pool, prompt(1))).engine == "a"
            async with ready_pool(engines) as late:
                assert list(late.in_flight()) == ["a"]
            engines["b"].close()
            publish(ToyCache(), engines["b"].address)
            await until(lambda: "b" in pool.in_flight())

    run(main)
