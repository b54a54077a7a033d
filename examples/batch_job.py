"""Ask questions about shared documents on several engines, and compute each document only once.

    python examples/batch_job.py MODEL documents/ "Who wrote it?" "When?" --engines 4
    ray job submit --working-dir . -- python examples/batch_job.py MODEL documents/ "Who wrote it?"

It needs a running Ray cluster. It prints a JSON line for each answer, then one with the tokens that
each source served.
"""

import argparse
import json
import time
from collections import Counter
from pathlib import Path

import ray

JOIN_SECONDS = 120


@ray.remote(num_cpus=0, num_gpus=1)
class Engine:
    def __init__(self, options):
        from vllm import LLM, SamplingParams

        self.sampling = SamplingParams(temperature=0, max_tokens=options.max_tokens)
        # Inside Ray, kvtier finds the cluster by itself.
        settings = {"pool": options.pool, "host_size": options.host_size}
        self.llm = LLM(
            options.model,
            kv_transfer_config={
                "kv_connector": "KVTierConnector",
                "kv_role": "kv_both",
                "kv_connector_extra_config": settings,
            },
            disable_log_stats=False,
            **options.engine_args,
        )

    def await_peers(self, count):
        """Wait until this engine sees `count` peers, or for `JOIN_SECONDS` at most.

        An engine serves before it has joined its pool, but a short job does better to wait.
        """
        self.answer(["Hello"])  # Metrics start with the first step.
        deadline = time.monotonic() + JOIN_SECONDS
        while time.monotonic() < deadline:
            if any(peers.value >= count for peers in self.metrics("vllm:kvtier_peers")):
                return
            time.sleep(0.2)

    def answer(self, prompts):
        """For each prompt: the answer, and how many of the prompt's tokens came from a cache."""
        outputs = self.llm.generate(prompts, self.sampling, use_tqdm=False)
        return [(output.outputs[0].text, output.num_cached_tokens) for output in outputs]

    def sources(self):
        """How many prompt tokens each source has served so far."""
        served = self.metrics("vllm:prompt_tokens_cached_by_source")
        return Counter({metric.labels["source"]: metric.value for metric in served})

    def metrics(self, name):
        return [metric for metric in self.llm.get_metrics() if metric.name == name]


def main(options):
    ray.init("auto", log_to_driver=False)
    documents = {path.name: path.read_text() for path in sorted(options.documents.glob("*.txt"))}
    engines = [Engine.remote(options) for _ in range(options.engines)]
    ray.get([engine.await_peers.remote(len(engines) - 1) for engine in engines])
    shares = [list(documents)[first :: len(engines)] for first in range(len(engines))]
    for turn, question in enumerate(options.questions):
        # With a pool it does not matter who gets what. Here each share moves on at every turn.
        replies = []
        for number, names in enumerate(shares):
            engine = engines[(number + turn) % len(engines)]
            prompts = [f"{documents[name]}\n\n{question}" for name in names]
            replies.append(engine.answer.remote(prompts))
        for names, answers in zip(shares, ray.get(replies), strict=True):
            for name, (text, cached) in zip(names, answers, strict=True):
                line = {"document": name, "question": question, "answer": text, "cached": cached}
                print(json.dumps(line))
    served = Counter()
    for sources in ray.get([engine.sources.remote() for engine in engines]):
        served += sources
    print(json.dumps(served))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model")
    parser.add_argument("documents", type=Path, help="a folder of .txt files")
    parser.add_argument("questions", nargs="+")
    parser.add_argument("--engines", type=int, default=2, help="each takes one GPU")
    parser.add_argument("--pool", default="batch")
    parser.add_argument("--host-size", default="4GiB")
    parser.add_argument("--max-tokens", type=int, default=64)
    parser.add_argument("--engine-args", type=json.loads, default={}, help="JSON, for vllm.LLM")
    main(parser.parse_args())
