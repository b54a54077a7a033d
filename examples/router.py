"""An OpenAI-compatible router that sends each request to the engine that holds its prefix.

    python examples/router.py --port 8000 --key-file events.key \\
        --engine http://10.0.0.5:8000 tcp://10.0.0.5:5557 \\
        --engine http://10.0.0.6:8000 tcp://10.0.0.6:5557

The engines must serve the same model. Responses carry two more headers: `x-kvtier-engine`, and
`x-kvtier-cached-tokens`, which is the router's prediction. It needs aiohttp, which vLLM installs.
"""

import argparse
import asyncio
import itertools
from contextlib import AsyncExitStack

import aiohttp
from aiohttp import web

from kvtier.events import EnginePool, Lease, Match, PoolClosedError

# The fields of a request that decide its prompt's tokens.
PROMPT_FIELDS = (
    "model",
    "prompt",
    "messages",
    "tools",
    "documents",
    "reasoning_effort",
    "chat_template",
    "chat_template_kwargs",
    "add_generation_prompt",
    "add_special_tokens",
    "continue_final_message",
)
ASK_TIMEOUT = aiohttp.ClientTimeout(total=10)
FORWARD_TIMEOUT = aiohttp.ClientTimeout(total=None, sock_connect=10)
MAX_BODY_BYTES = 64 << 20


def failure(status, message):
    return web.json_response({"error": {"message": message, "code": status}}, status=status)


def pick(mapping, *names):
    """The entries of `mapping` that have these names."""
    return {name: mapping[name] for name in names if name in mapping}


class Router:
    """The HTTP handlers. Engines are named by their HTTP addresses."""

    def __init__(self, pool, session, options):
        self.pool = pool
        self.session = session
        self.wait_s = options.wait
        self.round_robin = None
        if options.round_robin:
            self.round_robin = itertools.cycle(dict(options.engine))
        self.is_adapter = {}  # For each model's name, whether it is a LoRA adapter.

    async def health(self, _request):
        engines = self.pool.in_flight()
        faults = {name: fault.detail for name, fault in self.pool.key_faults().items()}
        body = {"in_flight": engines, "key_faults": faults}
        return web.json_response(body, status=200 if engines else 503)

    async def models(self, request):
        models = await self.ask(request, "GET", "/v1/models")
        if not models:
            return failure(502, "no engine listed its models")
        return web.json_response(models)

    async def complete(self, request):
        """Choose an engine for a completion, and hold its slot until the answer has been sent."""
        try:
            body = await request.json()
        except ValueError:
            body = None
        if not isinstance(body, dict):
            return failure(400, "the body must be a JSON object")
        tokens = await self.tokens(request, body)
        salt = body.get("cache_salt")
        identity = {
            "adapter": await self.adapter(request, body.get("model")),
            "salt": salt if isinstance(salt, str) else None,
        }
        if self.round_robin:
            engine = next(self.round_robin)
            match = self.pool.index.match(tokens, **identity).get(engine, Match())
            return await self.forward(request, Lease(engine, match))
        async with AsyncExitStack() as stack:
            try:
                async with asyncio.timeout(self.wait_s):
                    lease = await stack.enter_async_context(self.pool.acquire(tokens, **identity))
            except (TimeoutError, PoolClosedError):
                return failure(503, "every engine is busy or silent")
            return await self.forward(request, lease)

    async def tokens(self, request, body):
        """The tokens of a request's prompt, or [] if the prompt is invalid.

        An invalid request is then routed by load alone, and its engine says what is wrong.
        """
        prompt = body.get("prompt")
        if isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list):
            prompt = prompt[0]  # A batch is routed by its first prompt.
            body = body | {"prompt": prompt}
        if isinstance(prompt, list):
            return prompt if all(isinstance(token, int) for token in prompt) else []
        answer = await self.ask(request, "POST", "/tokenize", pick(body, *PROMPT_FIELDS))
        return answer.get("tokens", [])

    async def adapter(self, request, model):
        """The name of the LoRA adapter that a request uses, or None for the base model."""
        if not isinstance(model, str):
            return None
        if model not in self.is_adapter:
            models = await self.ask(request, "GET", "/v1/models")
            for card in models.get("data", []):
                self.is_adapter[card["id"]] = card.get("parent") is not None
        return model if self.is_adapter.get(model) else None

    async def ask(self, request, method, path, body=None):
        """Ask the least busy engine that can be reached. Returns its JSON, or {} on failure."""
        load = self.pool.in_flight()
        headers = pick(request.headers, "Authorization")
        for engine in sorted(load, key=load.get):
            try:
                async with self.session.request(
                    method, engine + path, json=body, headers=headers, timeout=ASK_TIMEOUT
                ) as response:
                    return await response.json() if response.ok else {}
            except (aiohttp.ClientError, TimeoutError):
                continue
        return {}

    async def forward(self, request, lease):
        """Send a request to the lease's engine, and stream the answer back."""
        headers = pick(request.headers, "Authorization", "X-Request-Id")
        try:
            upstream = await self.session.post(
                lease.engine + request.path,
                data=await request.read(),
                headers=headers | {"Content-Type": "application/json"},
            )
        except aiohttp.ClientError as error:
            return failure(502, f"{lease.engine}: {error}")
        async with upstream:
            headers = pick(upstream.headers, "Content-Type")
            headers["x-kvtier-engine"] = lease.engine
            headers["x-kvtier-cached-tokens"] = str(lease.match.tokens)
            response = web.StreamResponse(status=upstream.status, headers=headers)
            await response.prepare(request)
            async for chunk in upstream.content.iter_any():
                await response.write(chunk)
            await response.write_eof()
            return response


async def make_app(options):
    pool = EnginePool(dict(options.engine), limit=options.limit, key_file=options.key_file)
    session = aiohttp.ClientSession(
        timeout=FORWARD_TIMEOUT,
        connector=aiohttp.TCPConnector(limit=0),  # The pool sets the limits.
    )
    router = Router(pool, session, options)
    app = web.Application(client_max_size=MAX_BODY_BYTES)
    app.router.add_get("/health", router.health)
    app.router.add_get("/v1/models", router.models)
    app.router.add_post("/v1/completions", router.complete)
    app.router.add_post("/v1/chat/completions", router.complete)
    app.on_cleanup.append(lambda _: pool.close())
    app.on_cleanup.append(lambda _: session.close())
    return app


def parse(arguments=None):
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--engine",
        action="append",
        nargs=2,
        required=True,
        metavar=("URL", "EVENTS"),
        help="an engine's HTTP address, without /v1, and its events_endpoint; once for each",
    )
    parser.add_argument("--key-file", help="the engines' events_key_file")
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--limit", type=int, default=32, help="requests in flight on each engine")
    parser.add_argument("--wait", type=float, default=60, help="seconds to wait for a free engine")
    parser.add_argument(
        "--round-robin", action="store_true", help="ignore caches and limits, for comparison"
    )
    options = parser.parse_args(arguments)
    options.engine = [(url.rstrip("/"), events) for url, events in options.engine]
    return options


if __name__ == "__main__":
    options = parse()
    # Cancelling the handler when its client leaves frees the slot and stops the engine's work.
    web.run_app(make_app(options), host=options.host, port=options.port, handler_cancellation=True)
