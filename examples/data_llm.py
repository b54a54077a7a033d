"""Ray Data LLM, with workers that load each other's blocks.

    python examples/data_llm.py MODEL documents/ "Who wrote it?" "When?" --workers 4

It needs a running Ray cluster, and `ray[llm]`. It asks each question about each document, and
prints a JSON line for each answer. Ray Data gives a row to any worker, which loads the document
from a worker that has seen it. Ray's metrics count those hits, as
`ray_vllm_kvtier_hit_tokens_total{tier="peer"}`.
"""

import argparse
import json
import math
from pathlib import Path

import ray
from ray.data.llm import build_processor, vLLMEngineProcessorConfig


def main(options):
    ray.init("auto", log_to_driver=False)
    transfer = {
        "kv_connector": "KVTierConnector",
        "kv_role": "kv_both",
        # Inside Ray, kvtier finds the cluster by itself.
        "kv_connector_extra_config": {"pool": options.pool, "host_size": options.host_size},
    }
    config = vLLMEngineProcessorConfig(
        model_source=options.model,
        engine_kwargs={"kv_transfer_config": transfer, **options.engine_args},
        concurrency=(options.workers, options.workers),
        batch_size=options.batch_size,
        # The prompts are plain text, which the engines turn into tokens and back.
        chat_template_stage=False,
        tokenize_stage=False,
        detokenize_stage=False,
    )
    sampling = {"temperature": 0, "max_tokens": options.max_tokens, "logprobs": 0}
    processor = build_processor(
        config,
        preprocess=lambda row: {
            "prompt": f"{row['text']}\n\n{row['question']}",
            "sampling_params": sampling,
        },
        postprocess=lambda row: {
            "document": row["document"],
            "question": row["question"],
            "answer": row["generated_text"],
            "logprob": sum(each["logprob"] for step in row["logprobs"] for each in step.values()),
        },
    )
    documents = {path.name: path.read_text() for path in sorted(options.documents.glob("*.txt"))}
    # The rows are ordered by question, so that a document has been computed before it comes again.
    rows = [
        {"document": name, "text": text, "question": question}
        for question in options.questions
        for name, text in documents.items()
    ]
    batches = math.ceil(len(rows) / options.batch_size)
    dataset = ray.data.from_items(rows, override_num_blocks=batches)
    for row in processor(dataset).iter_rows():
        print(json.dumps(row))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model")
    parser.add_argument("documents", type=Path, help="a folder of .txt files")
    parser.add_argument("questions", nargs="+")
    parser.add_argument("--workers", type=int, default=2, help="each takes one GPU")
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--pool", default="data-llm")
    parser.add_argument("--host-size", default="4GiB")
    parser.add_argument("--max-tokens", type=int, default=64)
    parser.add_argument("--engine-args", type=json.loads, default={}, help="JSON, for vLLM")
    main(parser.parse_args())
