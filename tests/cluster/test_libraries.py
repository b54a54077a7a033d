"""The examples for Ray's job server, Ray Serve, Ray Serve LLM and Ray Data LLM."""

import time

import pytest

from kvtier.events._key_file import write_key
from tests.cluster import jobs
from tests.cluster.jobs import EXAMPLES, JOB
from tests.cluster.nodes import FullRay
from tests.releases import PYTHON_0_34

pytestmark = [pytest.mark.slow, pytest.mark.soak, pytest.mark.timeout(2400)]


def test_ray_serve_llm(llama):
    with FullRay(PYTHON_0_34) as ray:
        jobs.assert_serve_llm_shares(ray, llama)


def test_ray_data_llm(llama, tmp_path):
    with FullRay(PYTHON_0_34) as ray:
        jobs.assert_data_llm_shares(ray, llama, tmp_path)


def test_the_batch_job_by_ray_job_submit(llama, documents):
    with FullRay() as ray:
        submit = "-m", "ray.scripts.scripts", "job", "submit", "--working-dir", EXAMPLES, "--"
        job = "python", "batch_job.py", llama, documents, *["Who?"] * 3, "--max-tokens=4", *JOB
        printed = ray.run(*submit, *job, RAY_ADDRESS=ray.dashboard)
        jobs.assert_batch_job_shared(ray, llama, documents, printed)


def test_serve_replicas(llama, tmp_path):
    write_key(key := tmp_path / "events.key")
    example = EXAMPLES / "serve_replicas.py"
    probe = ("/", {"prompt": "Hello", "max_tokens": 4})
    with (
        FullRay() as ray,
        jobs.serving(ray, example, llama, "--key-file", key, *JOB, probe=probe) as ask,
    ):
        bodies = [{"prompt": f"Story {n} goes on. " * 10, "max_tokens": 4} for n in range(4)]
        firsts = list(map(ask, bodies))
        assert {answer["replica"] for answer in firsts} == {"replica-0", "replica-1"}
        time.sleep(1)
        for body, first in reversed(list(zip(bodies, firsts, strict=True))):
            again = ask(body)
            assert (again["replica"], again["text"]) == (first["replica"], first["text"])
            assert again["cached_tokens"] == again["expected_tokens"] >= 160
