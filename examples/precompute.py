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
"""

import argparse
import json
import sys
from pathlib import Path

# Computing can outrun a store. Waiting after every few documents keeps any block from being lost.
DOCUMENTS_AT_A_TIME = 16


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


def store(options, texts):
    """Compute these texts on one engine. Returns whether all of them were stored."""
    from vllm import LLM, SamplingParams

    from kvtier.kv_connector import wait_until_stored

    transfer = {
        "kv_connector": "KVTierConnector",
        "kv_role": "kv_both",
        "kv_connector_extra_config": {"host_size": options.host_size, **settings_for(options)},
    }
    llm = LLM(options.model, kv_transfer_config=transfer, **options.engine_args)
    for at in range(0, len(texts), DOCUMENTS_AT_A_TIME):
        llm.generate(texts[at : at + DOCUMENTS_AT_A_TIME], SamplingParams(max_tokens=1))
        if not wait_until_stored(llm):
            return False
    return True


def store_on_ray(options, texts):
    """Divide the texts among Ray tasks. Returns whether all of them were stored."""
    import ray

    ray.init("auto", log_to_driver=False)
    task = ray.remote(num_gpus=1)(store)
    shares = (texts[n :: options.workers] for n in range(options.workers))
    return all(ray.get([task.remote(options, share) for share in shares if share]))


def main(options):
    texts = [path.read_text() for path in sorted(options.documents.glob("*.txt"))]
    is_stored = store_on_ray(options, texts) if options.workers else store(options, texts)
    if not is_stored:
        sys.exit("Some blocks were not stored: the engine's log says why.")
    print(f"Stored {len(texts)} documents in {options.store}")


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
