"""A router for vLLM's generation APIs. It sends each request to the engine that holds its prefix.

    python examples/router.py --port 8000 --key-file events.key \\
        --engine http://10.0.0.5:8000 tcp://10.0.0.5:5557 \\
        --engine http://10.0.0.6:8000 tcp://10.0.0.6:5557

With --engine-file or --service, engines can come and go while it runs. A request that fails before
its first byte is tried on another engine.

The engines must serve the same model. Responses carry two more headers: `x-kvtier-engine`, and
`x-kvtier-cached-tokens`, which is the router's prediction. It keeps no state, so it does not find
the engine that has a `previous_response_id`. It needs aiohttp, which vLLM installs.
"""

import argparse
import asyncio
import itertools
import logging
import socket
from contextlib import AsyncExitStack
from pathlib import Path

import aiohttp
from aiohttp import web

from kvtier.events import EnginePool, Lease, Match, PoolClosedError

GENERATION_PATHS = (
    "/v1/completions",
    "/v1/chat/completions",
    "/v1/chat/completions/batch",
    "/v1/responses",
    "/v1/messages",
    "/v1/messages/count_tokens",
    "/cohere/v2/chat",
    "/inference/v1/generate",
)
FORWARDED_HEADERS = ("Authorization", "X-Request-Id", "X-Api-Key", "Anthropic-Version")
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
MOST_ATTEMPTS = 3
DISCOVERY_SECONDS = 1.0


class NotAnsweredError(Exception):
    """An engine has failed before the client got a byte, so another can be tried."""

    def __init__(self, response, is_down):
        self.response = response  # For the client, if there is no other engine.
        self.is_down = is_down  # If not, the request itself may be at fault.


def failure(status, message):
    return web.json_response({"error": {"message": message, "code": status}}, status=status)


def pick(mapping, *names):
    """The entries of `mapping` that have these names."""
    return {name: mapping[name] for name in names if name in mapping}


def text_of(content):
    """The text in a message's content, or None if it has anything else."""
    if isinstance(content, str):
        return content
    parts = content if isinstance(content, list) else [None]
    texts = [part.get("text") if isinstance(part, dict) else None for part in parts]
    return "".join(texts) if all(isinstance(text, str) for text in texts) else None


def as_chat(body):
    """A chat with the same start as a request of the Messages or the Responses API.

    vLLM tokenizes only chats. The start is enough to find the engine that has the conversation.
    """
    turns = body.get("messages", body.get("input"))
    if not isinstance(turns, list):
        turns = [{"role": "user", "content": turns}]
    if system := body.get("system") or body.get("instructions"):
        turns = [{"role": "system", "content": system}, *turns]
    messages = []
    for turn in turns:
        text = text_of(turn.get("content")) if isinstance(turn, dict) else None
        if text is None:
            break
        messages.append({"role": turn.get("role"), "content": text})
    chat = pick(body, "model", "chat_template_kwargs") | {"messages": messages}
    if isinstance(body.get("tools"), list):
        chat["tools"] = [as_chat_tool(tool) for tool in body["tools"] if isinstance(tool, dict)]
    return chat


def as_chat_tool(tool):
    parameters = tool.get("input_schema", tool.get("parameters"))
    function = pick(tool, "name", "description") | {"parameters": parameters}
    return {"type": "function", "function": function}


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
            try:
                return await self.forward(request, Lease(engine, match))
            except NotAnsweredError as error:
                return error.response
        tried = set()
        while True:
            async with AsyncExitStack() as stack:
                try:
                    async with asyncio.timeout(self.wait_s):
                        acquiring = self.pool.acquire(tokens, exclude=tried, **identity)
                        lease = await stack.enter_async_context(acquiring)
                except (TimeoutError, PoolClosedError):
                    return failure(503, "every engine is busy, stopping or silent")
                try:
                    return await self.forward(request, lease)
                except NotAnsweredError as error:
                    tried.add(lease.engine)
                    if error.is_down:
                        self.pool.mark_failed(lease.engine)
                    # If no engine takes requests now, one may be about to start.
                    taking = self.pool.in_flight().keys()
                    if len(tried) == MOST_ATTEMPTS or (taking and taking <= tried):
                        return error.response

    async def tokens(self, request, body):
        """The tokens of a request's prompt, or [] if the prompt is invalid.

        An invalid request is then routed by load alone, and its engine says what is wrong.
        """
        if request.path in ("/v1/messages", "/v1/responses"):
            body = as_chat(body)
        prompt = body.get("prompt", body.get("token_ids"))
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
                    if response.status < 500:
                        return await response.json() if response.ok else {}
            except (aiohttp.ClientError, TimeoutError):
                continue
        return {}

    async def forward(self, request, lease):
        """Send a request to the lease's engine, and stream the answer back."""
        async with AsyncExitStack() as stack:
            try:
                sending = self.session.post(
                    lease.engine + request.path,
                    data=await request.read(),
                    headers=pick(request.headers, *FORWARDED_HEADERS)
                    | {"Content-Type": "application/json"},
                )
                upstream = await stack.enter_async_context(sending)
                first_chunk = await (upstream.content.readany() if upstream.ok else upstream.read())
            except aiohttp.ClientError as error:
                response = failure(502, f"{lease.engine}: {error}")
                raise NotAnsweredError(response, is_down=True) from None
            headers = pick(upstream.headers, "Content-Type")
            headers["x-kvtier-engine"] = lease.engine
            headers["x-kvtier-cached-tokens"] = str(lease.match.tokens)
            if upstream.status >= 500:
                response = web.Response(status=upstream.status, headers=headers, body=first_chunk)
                raise NotAnsweredError(response, is_down=False)
            response = web.StreamResponse(status=upstream.status, headers=headers)
            await response.prepare(request)
            await response.write(first_chunk)
            async for chunk in upstream.content.iter_any():
                await response.write(chunk)
            await response.write_eof()
            return response


async def discover(options):
    """The engines that the options name now: each one's events endpoint, by its URL."""
    engines = dict(options.engine)
    if options.engine_file:
        for line in options.engine_file.read_text("utf-8-sig").splitlines():
            if words := line.partition("#")[0].split():
                url, events = words
                engines[url.rstrip("/")] = events
    if options.service:
        name, http_port, events_port = options.service
        loop = asyncio.get_running_loop()
        for family, *_, (address, *_) in await loop.getaddrinfo(name, 0, type=socket.SOCK_STREAM):
            host = f"[{address}]" if family == socket.AF_INET6 else address
            engines[f"http://{host}:{http_port}"] = f"tcp://{host}:{events_port}"
    return engines


async def follow_changes(pool, options):
    known = dict(options.engine)
    while True:
        try:
            found = await discover(options)
            for url, _ in known.items() - found.items():
                pool.remove(url)
                del known[url]
            for url, events in found.items() - known.items():
                pool.add(url, events)
                known[url] = events
        except (OSError, ValueError) as error:
            logging.warning("Cannot update the engines: %s", error)
        await asyncio.sleep(DISCOVERY_SECONDS)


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
    for path in GENERATION_PATHS:
        app.router.add_post(path, router.complete)
    following = asyncio.create_task(follow_changes(pool, options))

    async def stop_following(_app):
        following.cancel()

    app.on_cleanup.append(stop_following)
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
        default=[],
        metavar=("URL", "EVENTS"),
        help="an engine's HTTP address, without /v1, and its events_endpoint; once for each",
    )
    parser.add_argument(
        "--engine-file", type=Path, help="a line with URL and EVENTS for each; read every second"
    )
    parser.add_argument(
        "--service",
        nargs=3,
        metavar=("NAME", "HTTP_PORT", "EVENTS_PORT"),
        help="a DNS name with an address for each engine, such as a headless Service's",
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
    if not (options.engine or options.engine_file or options.service):
        parser.error("give --engine, --engine-file or --service")
    if options.round_robin and (options.engine_file or options.service):
        parser.error("--round-robin takes its engines only from --engine")
    options.engine = [(url.rstrip("/"), events) for url, events in options.engine]
    return options


if __name__ == "__main__":
    options = parse()
    # Cancelling the handler when its client leaves frees the slot and stops the engine's work.
    web.run_app(make_app(options), host=options.host, port=options.port, handler_cancellation=True)
