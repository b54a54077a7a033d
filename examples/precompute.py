"""Compute documents once, into a folder or a bucket that servers then open read-only.

    python examples/precompute.py MODEL documents/ /mnt/nvme/kv --size 100GiB
    vllm serve MODEL --kv-transfer-config '{"kv_connector": "KVTierConnector", "kv_role": "kv_both",
      "kv_connector_extra_config": {"disk_path": "/mnt/nvme/kv", "disk_mode": "read-only"}}'

With `--workers`, it is a job on a running Ray cluster, whose nodes have credentials and the key:

    kvtier key /etc/kv.key
    python examples/precompute.py MODEL documents/ s3://bucket/kv --key-file /etc/kv.key --workers 8
    vllm serve MODEL --kv-transfer-config '{"kv_connector": "KVTierConnector", "kv_role": "kv_both",
      "kv_connector_extra_config": {"remote_url": "s3://bucket/kv", "remote_mode": "read-only",
      "remote_key_file": "/etc/kv.key"}}'

A prompt hits if it starts with a document, on a server with the same model and cache options.
At the end, a fresh engine asks for each document, and the job says how much it has found.
"""

import argparse
import json
import math
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

# Computing can outrun a store. Waiting after every few documents keeps any block from being lost.
DOCUMENTS_AT_A_TIME = 16
BUCKET_SPAN = 256  # A bucket stores prompts in steps of at least this many tokens.


class Found(NamedTuple):
    """What a fresh engine has found of one document."""

    tokens: int
    stored: int
    is_whole: bool  # It lacks at most its last few tokens, which no store can hold.


def settings_for(options):
    """kvtier's settings for writing to the bucket or the folder that the user named."""
    if "://" in options.store:
        return {
            "remote_url": options.store,
            "remote_size": options.size,
            "remote_key_file": options.key_file,
            "allow_unencrypted": ["remote"] if options.allow_unencrypted else [],
        }
    # A short job would be over before a flusher actor was up.
    return {"disk_path": options.store, "disk_size": options.size, "flush": "thread"}


def start_engine(options, **settings):
    from vllm import LLM

    settings = {"host_size": options.host_size, **settings_for(options), **settings}
    transfer = {
        "kv_connector": "KVTierConnector",
        "kv_role": "kv_both",
        "kv_connector_extra_config": settings,
    }
    return LLM(options.model, kv_transfer_config=transfer, **options.engine_args)


def store(options, texts):
    """Compute these texts on one engine."""
    from vllm import SamplingParams

    from kvtier.kv_connector import wait_until_stored

    llm = start_engine(options)
    for at in range(0, len(texts), DOCUMENTS_AT_A_TIME):
        llm.generate(texts[at : at + DOCUMENTS_AT_A_TIME], SamplingParams(max_tokens=1))
        wait_until_stored(llm)  # It logs whatever was left out, and `find` counts it.
    return []


def find(options, texts):
    """Ask a fresh engine for each text, since a full store has evicted some without a word."""
    from vllm import SamplingParams

    from kvtier.kv_connector import wait_until_stored

    is_bucket = "://" in options.store
    # A writer can be waited for, and so is sure to have opened the store. It stores nothing here.
    llm = start_engine(options)
    wait_until_stored(llm)
    only_read = {"kv_transfer_params": {"kvtier": {"store": False}}}
    step = llm.llm_engine.vllm_config.cache_config.block_size
    if is_bucket:
        step *= math.ceil(BUCKET_SPAN / step)
    found = []
    for text in texts:
        sampling = SamplingParams(max_tokens=1, extra_args=only_read)
        (output,) = llm.generate(text, sampling, use_tqdm=False)
        tokens = len(output.prompt_token_ids)
        stored = output.num_cached_tokens
        found.append(Found(tokens, stored, stored > 0 and stored >= (tokens - 1) // step * step))
        if not found[-1].is_whole:  # What was computed must not count for the next text.
            llm.reset_prefix_cache()
    return found


def run(work, options, texts):
    """Do some work on the texts, with a new process for each engine. Gives all of its results."""
    if not options.workers:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            return process.submit(work, options, texts).result()
    import ray

    ray.init("auto", log_to_driver=False, ignore_reinit_error=True)
    task = ray.remote(num_gpus=1)(work)
    shares = (texts[n :: options.workers] for n in range(options.workers))
    by_task = ray.get([task.remote(options, share) for share in shares if share])
    return [result for results in by_task for result in results]


def main(options):
    texts = [path.read_text() for path in sorted(options.documents.glob("*.txt"))]
    if not texts:
        sys.exit(f"{options.documents} has no .txt files.")
    run(store, options, texts)
    found = run(find, options, texts)
    whole = sum(each.is_whole for each in found)
    stored = sum(each.stored for each in found)
    tokens = f"{stored:,} of their {sum(each.tokens for each in found):,} tokens"
    if whole < len(texts):
        sys.exit(
            f"Only {whole} of {len(texts)} documents are whole in {options.store}, which has"
            f" {tokens}. Raise --size, or see the engine's log for what was left out."
        )
    print(f"Stored {len(texts)} documents in {options.store}: {tokens}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model")
    parser.add_argument("documents", type=Path, help="a folder of .txt files")
    parser.add_argument("store", help="the folder to write, or a URL such as s3://bucket/prefix")
    parser.add_argument("--size", default="10GiB", help="the most that the store may hold")
    parser.add_argument("--key-file", help="a URL needs it: make one with `kvtier key FILE`")
    parser.add_argument("--allow-unencrypted", action="store_true", help="use a URL with no key")
    parser.add_argument("--workers", type=int, default=0, help="Ray tasks, each with one GPU")
    parser.add_argument("--host-size", default="4GiB")
    parser.add_argument("--engine-args", type=json.loads, default={}, help="JSON, for vllm.LLM")
    options = parser.parse_args()
    if "://" in options.store and not (options.key_file or options.allow_unencrypted):
        parser.error("a URL needs --key-file (`kvtier key FILE` makes one) or --allow-unencrypted")
    main(options)
