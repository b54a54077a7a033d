"""Dynamo's `SelectionService`, which Ray Serve's router wraps, in a process of its own."""

import asyncio
import json
import subprocess
import sys

SCOPE = {"model_name": "default", "routing_group": "default"}


class Dynamo:
    """A router that follows one engine. With no peers, it connects only to these addresses."""

    def __init__(self, stream, replay=None):
        import pytest

        from tests.releases import PYTHON_WITH_DYNAMO

        if not PYTHON_WITH_DYNAMO.exists():
            pytest.skip("Dynamo is not installed: `make test` does that")
        self._process = subprocess.Popen(
            [PYTHON_WITH_DYNAMO, "-P", __file__, stream, *filter(None, [replay])],
            env={"OTEL_EXPORT_ENABLED": "0", "DYN_LOG": "error"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def __enter__(self):
        assert self.overlap([0]) == {}
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.communicate()

    def overlap(self, tokens):
        """The tokens that it expects from each of vLLM's sources."""
        print(json.dumps(tokens), file=self._process.stdin, flush=True)
        up_to = json.loads(self._process.stdout.readline())
        gpu, cpu, disk = up_to["gpu"], up_to["cpu"], up_to["disk"]
        found = {"device": gpu, "host": cpu - gpu, "disk": disk - cpu}
        return {source: count for source, count in found.items() if count}


async def _serve(stream, replay=None):
    from dynamo.llm import SelectionService

    router = SelectionService(indexer_threads=4)
    worker = {"worker_id": 1, "endpoint": "ray://label", "block_size": 16}
    worker |= {"data_parallel_start_rank": 0, "data_parallel_size": 1}
    worker |= {"max_num_batched_tokens": 512, "kv_events_endpoints": {0: stream}}
    await router.upsert_worker(SCOPE | worker | ({"replay_endpoint": replay} if replay else {}))
    while line := await asyncio.to_thread(sys.stdin.readline):
        choice = await router.select(SCOPE | {"token_ids": json.loads(line)})
        print(json.dumps(choice["overlap"]), flush=True)


if __name__ == "__main__":
    asyncio.run(_serve(*sys.argv[1:]))
