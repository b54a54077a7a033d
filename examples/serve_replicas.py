"""Ray Serve replicas behind `EnginePool`, which sends each prompt to the one that holds its prefix.

    kvtier key /etc/events.key
    python examples/serve_replicas.py MODEL --key-file /etc/events.key --replicas 2
    curl localhost:8000 -d '{"prompt": "Once upon a time", "max_tokens": 32}'

It needs `ray[serve]`, and a running Ray cluster whose nodes all have the key file. The replicas
also form a pool, so a prompt that has to go to another replica still finds its blocks.
"""

import argparse
import asyncio
import json
import os
import uuid

import ray
from ray import serve

from kvtier.events import EnginePool

REQUESTS_A_REPLICA = 32


@serve.deployment(
    ray_actor_options={"num_cpus": 0, "num_gpus": 1}, max_ongoing_requests=REQUESTS_A_REPLICA
)
class Replica:
    """One vLLM engine, which publishes its cache's events for the router."""

    def __init__(self, options, events_port):
        from vllm import AsyncEngineArgs
        from vllm.config import KVTransferConfig
        from vllm.v1.engine.async_llm import AsyncLLM

        # The router may be on another node. Events carry prompts, so only the key opens this port.
        self.events = f"tcp://{ray.util.get_node_ip_address()}:{events_port}"
        transfer = KVTransferConfig(
            kv_connector="KVTierConnector",
            kv_role="kv_both",
            kv_connector_extra_config={
                "pool": options.pool,
                "host_size": options.host_size,
                "events_endpoint": self.events,
                "events_key_file": options.key_file,
            },
        )
        self.engine = AsyncLLM.from_engine_args(
            AsyncEngineArgs(options.model, kv_transfer_config=transfer, **options.engine_args)
        )

    async def events_endpoint(self):
        return self.events

    async def generate(self, tokens, max_tokens):
        from vllm import SamplingParams

        sampling = SamplingParams(temperature=0, max_tokens=max_tokens)
        outputs = self.engine.generate({"prompt_token_ids": tokens}, sampling, uuid.uuid4().hex)
        async for output in outputs:
            last = output  # Each output has all the text so far.
        return {"text": last.outputs[0].text, "cached_tokens": last.num_cached_tokens}


@serve.deployment(ray_actor_options={"num_cpus": 0}, max_ongoing_requests=1024)
class Router:
    """Takes HTTP requests, and passes each to the replica that `EnginePool` chooses."""

    async def __init__(self, model, replicas, key_file):
        from transformers import AutoTokenizer

        self.tokenizer = AutoTokenizer.from_pretrained(model)
        self.replicas = replicas
        endpoints = {name: await each.events_endpoint.remote() for name, each in replicas.items()}
        self.pool = EnginePool(endpoints, limit=REQUESTS_A_REPLICA, key_file=key_file)

    async def __call__(self, request):
        body = await request.json()
        tokens = await asyncio.to_thread(self.tokenizer.encode, body["prompt"])
        async with self.pool.acquire(tokens) as lease:
            replica = self.replicas[lease.engine]
            answer = await replica.generate.remote(tokens, body.get("max_tokens", 64))
        return answer | {"replica": lease.engine, "expected_tokens": lease.match.tokens}


def main(options):
    ray.init("auto", log_to_driver=False)
    serve.start(proxy_location="HeadOnly", http_options={"host": "127.0.0.1", "port": options.port})
    # Serve itself picks among the replicas of one deployment, so each engine gets its own.
    replicas = {}
    for number in range(options.replicas):
        name = f"replica-{number}"
        replicas[name] = Replica.options(name=name).bind(options, options.events_port + number)
    try:
        serve.run(Router.bind(options.model, replicas, options.key_file), blocking=True)
    finally:
        serve.shutdown()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model")
    parser.add_argument(
        "--key-file", type=os.path.abspath, required=True, help="for events: see `kvtier key`"
    )
    parser.add_argument("--replicas", type=int, default=2, help="each takes one GPU")
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--events-port", type=int, default=5557, help="the first replica's")
    parser.add_argument("--pool", default="serve")
    parser.add_argument("--host-size", default="4GiB")
    parser.add_argument("--engine-args", type=json.loads, default={}, help="JSON, for vLLM")
    main(parser.parse_args())
