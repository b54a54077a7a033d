"""The scheduler's memory with DeepSeek-V4's cache groups, on the simulation with no model."""

import argparse
import gc
import logging
import tempfile

import psutil

from tests.rig.engine import Rig
from tests.rig.moves import job
from tests.rig.shapes import SHAPES

TOKENS = 32_768


def private_bytes():
    gc.collect()
    memory = psutil.Process().memory_info()
    return memory.rss - memory.shared  # Without the arena, which `host_size` pays for.


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--host-blocks", type=int, default=30_000)
    host_blocks = parser.parse_args().host_blocks
    logging.disable(logging.WARNING)
    setup = SHAPES["DeepSeek-V4"].but(device_blocks=4000, host_blocks=host_blocks, policy="lru")
    setup = setup.but(longest=TOKENS + 256, step_tokens=4096, piece_blocks=64, vllm_events=False)
    with (
        tempfile.TemporaryDirectory() as folder,
        Rig(setup, folder, audit_every=0, paces=(0.00002,), blind=True) as rig,
    ):
        rig.run(job(0, TOKENS + 7))
        # They fill the tier 1.5 times.
        before = private_bytes()
        prompts = host_blocks // 100
        for number in range(1, prompts):
            rig.run(job(number, TOKENS + 7))
        grown = private_bytes() - before
        ledger = rig.cache.ledger
        (cached,) = rig.run(job(prompts - 20, TOKENS + 7))
        print(f"{prompts} prompts; {ledger.host.slots.used:,} of {host_blocks:,} host slots in use")
        print(f"{ledger.blocks.used:,} ledger rows; memory grew by {grown / 2**20:.0f} MiB")
        print(
            f"A late prompt's repeat: {cached:,} tokens, {rig.totals['hit_tokens:cpu']:,} from host"
        )


if __name__ == "__main__":
    main()
