"""Compute documents once, into a store that servers then open read-only.

    python examples/precompute.py MODEL documents/ /mnt/nvme/kv --size 100GiB
    vllm serve MODEL --kv-transfer-config '{"kv_connector": "KVTierConnector", "kv_role": "kv_both",
      "kv_connector_extra_config": {"disk_path": "/mnt/nvme/kv", "disk_mode": "read-only"}}'

A prompt hits if it starts with a document, on a server with the same model and cache options.
"""

import argparse
import json
import sys
from pathlib import Path

from vllm import LLM, SamplingParams

from kvtier.kv_connector import wait_until_stored

# Computing can outrun a drive. Waiting after every few documents keeps any block from being lost.
DOCUMENTS_AT_A_TIME = 16


def main(options):
    settings = {
        "host_size": options.host_size,
        "disk_path": options.store,
        "disk_size": options.size,
        "flush": "thread",  # A short job would be over before an actor was up.
    }
    llm = LLM(
        options.model,
        kv_transfer_config={
            "kv_connector": "KVTierConnector",
            "kv_role": "kv_both",
            "kv_connector_extra_config": settings,
        },
        **options.engine_args,
    )
    texts = [path.read_text() for path in sorted(options.documents.glob("*.txt"))]
    for at in range(0, len(texts), DOCUMENTS_AT_A_TIME):
        llm.generate(texts[at : at + DOCUMENTS_AT_A_TIME], SamplingParams(max_tokens=1))
        if not wait_until_stored(llm):
            sys.exit("Some blocks did not reach the disk: the log says why.")
    print(f"Stored {len(texts)} documents in {options.store}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model")
    parser.add_argument("documents", type=Path, help="a folder of .txt files")
    parser.add_argument("store", help="the folder to write")
    parser.add_argument("--size", default="10GiB", help="the most that the store may hold")
    parser.add_argument("--host-size", default="4GiB")
    parser.add_argument("--engine-args", type=json.loads, default={}, help="JSON, for vllm.LLM")
    main(parser.parse_args())
