"""Runs the examples that use Ray's libraries, and compares them with an engine without kvtier."""

import contextlib
import json
import signal
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest

from tests.cluster.nodes import eventually

EXAMPLES = Path(__file__).parents[2] / "examples"
SMALL = {"num_gpu_blocks_override": 256, "max_model_len": 512}
JOB = "--host-size", "32MiB", "--engine-args", json.dumps(SMALL)

_PLAIN = """
import json, sys
from vllm import LLM, SamplingParams
llm, answers = LLM(sys.argv[1], **json.loads(sys.argv[2])), []
for prompt in json.loads(sys.argv[3]):
    sampling = SamplingParams(temperature=0, max_tokens=4, logprobs=0)
    output = llm.generate(prompt, sampling, use_tqdm=False)[0].outputs[0]
    answers.append([output.text, output.cumulative_logprob])
print("answers", json.dumps(answers))
"""


def document(number):
    """It fills 19 blocks."""
    return f"Document {number:02} says this. " * 14


def plain_answers(ray, model, prompts):
    """Each prompt's text and log-probability, from vLLM alone.

    The last bits depend on the rest of a batch and on how much was cached. Wrong KV moves the sum
    in its first digits.
    """
    arguments = model, json.dumps(SMALL), json.dumps(prompts)
    printed = ray.run("-c", _PLAIN, *arguments, cwd="/", VLLM_ENABLE_V1_MULTIPROCESSING="0")
    (line,) = (line for line in printed.splitlines() if line.startswith("answers "))
    answers = json.loads(line.removeprefix("answers "))
    return [(text, pytest.approx(logprob, abs=1e-3)) for text, logprob in answers]


def printed_rows(printed):
    return [json.loads(line) for line in printed.splitlines() if line.startswith("{")]


def peer_tokens(ray):
    """By kvtier's count and by vLLM's, whichever is less."""
    ours = ray.metric("ray_vllm_kvtier_hit_tokens_total", tier="peer")
    theirs = ray.metric("ray_vllm_prompt_tokens_cached_by_source_total", source="p2p")
    return min(sum(ours), sum(theirs))


@contextlib.contextmanager
def serving(ray, *arguments, probe):
    """Runs an example until the block ends. `probe` is a path, and a body to send there."""
    with tempfile.NamedTemporaryFile("r") as log:
        with ray.nodes[0].inside():
            # A shell's background job ignores SIGINT, and its children would too.
            heed = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
            job = subprocess.Popen(
                [ray.python, *map(str, arguments)],
                env=ray.client_env(),
                cwd="/",
                stdout=log,
                stderr=log,
                preexec_fn=heed,
            )

        def ask(body):
            return json.loads(ray.fetch(f"http://127.0.0.1:8000{probe[0]}", body))

        def is_up():
            assert job.poll() is None, Path(log.name).read_text()[-12000:]
            time.sleep(1)
            with contextlib.suppress(OSError):
                return ask(probe[1])

        try:
            eventually(is_up, 1200)
            yield ask
        finally:
            job.send_signal(signal.SIGINT)
            with contextlib.suppress(subprocess.TimeoutExpired):
                job.wait(60)
            job.kill()
            job.wait()


def assert_serve_llm_shares(ray, model, examples=EXAMPLES):
    prompts = list(map(document, range(24)))
    expected = plain_answers(ray, model, prompts)
    body = {"model": "model", "temperature": 0, "max_tokens": 4, "logprobs": 0}
    probe = "/v1/completions", body | {"prompt": "Hello"}
    with serving(ray, examples / "serve_llm.py", model, *JOB, probe=probe) as ask:
        # A replica's metrics start with its first step.
        eventually(lambda: ask(probe[1]) and ray.metric("ray_vllm_kvtier_peers") == [1, 1], 300)
        # Serve picks replicas at random, and a busy machine can make a lookup late.
        for prompt, answer in zip(prompts, expected, strict=True):
            for _ in range(4):
                (choice,) = ask(body | {"prompt": prompt})["choices"]
                assert (choice["text"], sum(choice["logprobs"]["token_logprobs"])) == answer
                time.sleep(0.5)
            if peer_tokens(ray) >= 2 * 304:
                break
        eventually(lambda: peer_tokens(ray) >= 304, 30)
        print(f"Ray Serve LLM: peers served {peer_tokens(ray):g} tokens")


def assert_data_llm_shares(ray, model, folder, examples=EXAMPLES):
    # Enough rows to outlast the workers' way into their pool.
    names = [f"{number:02}.txt" for number in range(31)]
    questions = list("ABCDEFGH")
    for number, name in enumerate(names):
        (folder / name).write_text(document(number))
    asked = [(name, question) for name in names for question in questions]
    prompts = [f"{(folder / name).read_text()}\n\n{question}" for name, question in asked]
    expected = dict(zip(asked, plain_answers(ray, model, prompts), strict=True))
    job = examples / "data_llm.py", model, folder, *questions, "--max-tokens=4", "--batch-size=1"
    with ThreadPoolExecutor(1) as thread:
        printed = thread.submit(ray.run, *job, *JOB, cwd="/")
        served = 0
        while not printed.done():  # A worker's metrics end with it.
            time.sleep(1)
            served = max(served, peer_tokens(ray))
    rows = printed_rows(printed.result())
    assert {(r["document"], r["question"]): (r["answer"], r["logprob"]) for r in rows} == expected
    print(f"Ray Data LLM: peers served {served:g} tokens")
    assert served >= 304


def assert_batch_job_shared(ray, model, documents, printed):
    """It has asked one question three times, so each document went to both engines."""
    *rows, sources = printed_rows(printed)
    assert len(rows) == 12 and sources["p2p"] >= 304
    prompts = [f"{(documents / row['document']).read_text()}\n\n{row['question']}" for row in rows]
    expected = [text for text, _ in plain_answers(ray, model, prompts)]
    assert [row["answer"] for row in rows] == expected
