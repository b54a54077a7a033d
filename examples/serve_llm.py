"""Ray Serve LLM, with replicas that load each other's blocks.

    python examples/serve_llm.py MODEL --replicas 2
    curl localhost:8000/v1/completions --json '{"model": "model", "prompt": "Once upon a time"}'

It needs a running Ray cluster, and `ray[llm]`. Serve may send a prompt to any replica, and only
the first computes it. Ray's metrics count the others' hits, as
`ray_vllm_kvtier_hit_tokens_total{tier="peer"}`.
"""

import argparse
import json

import ray
from ray import serve
from ray.serve.llm import LLMConfig, build_openai_app


def main(options):
    ray.init("auto", log_to_driver=False)
    transfer = {
        "kv_connector": "KVTierConnector",
        # Serve's replica takes vLLM's config from another process, and never loads plugins.
        "kv_connector_module_path": "kvtier.kv_connector",
        "kv_role": "kv_both",
        # Inside Ray, kvtier finds the cluster by itself.
        "kv_connector_extra_config": {"pool": options.pool, "host_size": options.host_size},
    }
    config = LLMConfig(
        model_loading_config={"model_id": options.name, "model_source": options.model},
        deployment_config={"num_replicas": options.replicas},
        engine_kwargs={"kv_transfer_config": transfer, **options.engine_args},
    )
    serve.start(proxy_location="HeadOnly", http_options={"host": "127.0.0.1", "port": options.port})
    try:
        serve.run(build_openai_app({"llm_configs": [config]}), blocking=True)
    finally:
        serve.shutdown()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model")
    parser.add_argument("--name", default="model", help="what requests call the model")
    parser.add_argument("--replicas", type=int, default=2, help="each takes one GPU")
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--pool", default="serve-llm")
    parser.add_argument("--host-size", default="4GiB")
    parser.add_argument("--engine-args", type=json.loads, default={}, help="JSON, for vLLM")
    main(parser.parse_args())
