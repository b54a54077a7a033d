import asyncio
import runpy
import subprocess
import sys
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path

import pytest

from .support import ToyCache, curve, prompt

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.parametrize(
    ("script", "form"),
    [
        ("subscribe_raw.py", "gpu={} cpu={} disk={}"),
        ("subscribe.py", "{{'gpu': {}, 'cpu': {}, 'disk': {}}}"),
    ],
)
@pytest.mark.parametrize("key", ["ours", None])
def test_subscribers_follow_a_join_changes_and_a_restart(publish, cache, keys, key, script, form):
    def shows(*counts):
        return any(form.format(*counts) in line for line in process.stdout)

    for seed in range(5):
        cache.put(seed)
    publisher = publish(cache, curve=curve(keys[key]))
    command = [sys.executable, EXAMPLES / script, publisher.address]
    if key:
        command += ["--key-file", keys[key]]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert shows(15, 0, 0)
            cache.put(0, ("cpu", "disk"))
            cache.put(1, ())
            publisher.wake()
            assert shows(9, 3, 3)
            publisher.close()
            restarted = ToyCache()
            restarted.put(0, ("disk",))
            publish(restarted, publisher.address, curve=curve(keys[key]))
            assert shows(0, 0, 3)
        finally:
            process.kill()


@pytest.fixture
def start_router(publish, keys):
    """The router before two stand-ins for vLLM, of which the second holds prompt 1."""
    web = pytest.importorskip("aiohttp.web")
    from aiohttp.test_utils import TestClient, TestServer

    example = runpy.run_path(str(EXAMPLES / "router.py"))

    def stand_in(release):
        async def tokenize(request):
            body = await request.json()
            text = body.get("prompt") or body["messages"][0]["content"]
            return web.json_response({"tokens": prompt(int(text))})

        async def models(_):
            return web.json_response({"data": [{"id": "base"}, {"id": "lora", "parent": "base"}]})

        async def complete(request):
            body = await request.json()
            if request.host in body.get("fails_on", ""):
                return web.json_response({"error": "shutting down"}, status=500)
            if request.host in body.get("dies_on", ""):
                await web.StreamResponse().prepare(request)
                request.transport.abort()
            if not body.get("stream"):
                return web.json_response({"key": request.headers.get("Authorization"), **body})
            response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
            await response.prepare(request)
            await response.write(b"data: first\n")
            await release.wait()
            await response.write(b"data: [DONE]\n")
            return response

        app = web.Application()
        app.router.add_post("/tokenize", tokenize)
        app.router.add_get("/v1/models", models)
        app.router.add_post("/v1/{rest:.*}", complete)
        return TestServer(app)

    @asynccontextmanager
    async def start(*arguments):
        caches, release = [ToyCache(), ToyCache()], asyncio.Event()
        caches[1].put(1)
        async with asyncio.timeout(30), AsyncExitStack() as stack:
            servers = [await stack.enter_async_context(stand_in(release)) for _ in caches]
            urls = [str(server.make_url("")) for server in servers]
            for url, cache in zip(urls, caches, strict=True):
                arguments += ("--engine", url, publish(cache, curve=curve(keys["ours"])).address)
            arguments += ("--key-file", str(keys["ours"]))
            app = await example["make_app"](example["parse"](arguments))
            client = await stack.enter_async_context(TestClient(TestServer(app)))
            while not any([(await route(client, prompt=prompt(1)))[1] for _ in urls]):
                pass
            yield client, urls, release, servers

    return start


async def route(client, path="/v1/completions", **body):
    async with client.post(path, json=body) as response:
        assert response.status == 200
        return response.headers["x-kvtier-engine"], int(response.headers["x-kvtier-cached-tokens"])


def test_the_router_follows_the_cache(start_router):
    async def main():
        async with start_router() as (client, urls, _, _):
            for text in "1", prompt(1), ["1", "2"], [prompt(1)]:
                assert await route(client, prompt=text, model="base") == (urls[1], 12)
            chat = {"messages": [{"role": "user", "content": "1"}]}
            assert await route(client, "/v1/chat/completions", **chat) == (urls[1], 12)
            for other in {"model": "lora"}, {"cache_salt": "s"}, {"prompt": [None]}:
                assert (await route(client, **{"prompt": "1"} | other))[1] == 0
            response = await client.post(
                "/v1/completions", json={"prompt": "2"}, headers={"Authorization": "Bearer k"}
            )
            assert await response.json() == {"key": "Bearer k", "prompt": "2"}
            assert (await client.post("/v1/completions", data="[")).status == 400

    asyncio.run(main())


def test_the_router_streams_and_holds_its_slot_meanwhile(start_router):
    async def main():
        async with start_router("--limit", "1") as (client, urls, release, _):
            response = await client.post("/v1/completions", json={"prompt": "1", "stream": True})
            assert await response.content.readline() == b"data: first\n"
            assert await route(client, prompt="1") == (urls[0], 0)
            release.set()
            assert await response.read() == b"data: [DONE]\n"

    asyncio.run(main())


def test_the_routers_health_names_a_key_that_does_not_fit(start_router, publish, cache):
    async def main():
        async with start_router("--engine", "http://127.0.0.1:1", address) as (client, *_):
            while not (faults := (await (await client.get("/health")).json())["key_faults"]):
                await asyncio.sleep(0.01)
            assert "does not encrypt" in faults["http://127.0.0.1:1"]

    address = publish(cache).address
    asyncio.run(main())


def test_round_robin_takes_turns_and_a_dead_engine_is_a_bad_gateway(start_router):
    async def main():
        async with start_router("--round-robin") as (client, urls, _, servers):
            assert [(await route(client, prompt="1"))[0] for _ in range(4)] == urls * 2
            await servers[0].close()
            assert (await client.post("/v1/completions", json={"prompt": "1"})).status == 502

    asyncio.run(main())


def test_the_router_tries_another_engine_before_the_first_byte(start_router):
    async def main():
        async with start_router() as (client, urls, _, _):
            assert await route(client, prompt="1", fails_on=urls[1]) == (urls[0], 0)
            response = await client.post("/v1/completions", json={"fails_on": " ".join(urls)})
            assert (response.status, await response.json()) == (500, {"error": "shutting down"})
            assert await route(client, prompt="1") == (urls[1], 12)
            assert await route(client, prompt="1", dies_on=urls[1]) == (urls[0], 0)
            assert list((await (await client.get("/health")).json())["in_flight"]) == urls[:1]

    asyncio.run(main())


def test_the_router_leaves_an_engine_whose_port_has_closed(start_router):
    async def main():
        async with start_router() as (client, urls, _, servers):
            await servers[1].close()
            assert {await route(client, prompt="1") for _ in range(20)} == {(urls[0], 0)}

    asyncio.run(main())


def test_the_router_follows_the_cache_for_the_messages_and_responses_apis(start_router):
    async def main():
        async with start_router() as (client, urls, _, _):
            blocks = [{"type": "text", "text": "1"}]
            assert await route(client, "/v1/messages", system=blocks, messages=[]) == (urls[1], 12)
            assert await route(client, "/v1/responses", input="1") == (urls[1], 12)

    asyncio.run(main())


def test_the_router_finds_engines_in_a_file_and_by_a_name(tmp_path):
    example = runpy.run_path(str(EXAMPLES / "router.py"))
    (file := tmp_path / "engines").write_bytes(
        b"\xef\xbb\xbf# Ours\r\n\r\nhttp://a:1/ tcp://a:2\r\n"
    )
    options = example["parse"](["--engine-file", str(file), "--service", "127.0.0.1", "3", "4"])
    found = asyncio.run(example["discover"](options))
    assert found == {"http://a:1": "tcp://a:2", "http://127.0.0.1:3": "tcp://127.0.0.1:4"}
