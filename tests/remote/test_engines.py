"""What one real engine computed is an exact hit on another, after the first was killed."""

import os

import pytest

from kvtier.kv_connector import wait_until_stored
from tests import models, s3
from tests.cluster.jobs import EXAMPLES, JOB, SMALL, document
from tests.cluster.nodes import Cluster
from tests.engines import Server
from tests.inside import Inside
from tests.offline import Offline, connector
from tests.operations.support import reported
from tests.stores import eventually

pytestmark = pytest.mark.slow

PROMPT = models.prompt(600)
ROOMY = {"max_model_len": 700, "num_gpu_blocks_override": 400}
SHAPES = {
    "full attention": (models.llama, {}),
    "window and full": (models.gemma3, {}),
    "recurrent and full, on two ranks": (models.lfm2, {"tensor_parallel_size": 2}),
}
MORE_SHAPES = {
    "recurrent": (models.mamba2, {}),
    "pipeline parallel": (models.llama, {"pipeline_parallel_size": 2}),
    "mla on two ranks": (models.mla, {"tensor_parallel_size": 2}),
}


def without_kvtier(model, options):
    engine = Offline(model, **ROOMY | options)
    engine.ask(PROMPT)
    if model.endswith(("llama", "mla")):  # These hit in whole spans.
        assert engine.llm.reset_prefix_cache()
        engine.ask(PROMPT[:513], max_tokens=1)
    return engine.ask(PROMPT)


def with_a_bucket(model, options, settings, env):
    """Its process is killed as soon as this returns."""
    from kvtier.tiering._remote import source

    os.environ.update(env)
    source.LOOKUP_SECONDS = 30  # A busy machine must not make the lookup late.
    engine = Offline(model, connector(host_size="16MiB", **settings), **ROOMY | options)
    answer, _ = engine.ask(PROMPT)
    assert wait_until_stored(engine.llm)
    return answer, Inside.of(engine.llm).stats.totals


@pytest.mark.parametrize(
    "shape", [*SHAPES, *(pytest.param(each, marks=pytest.mark.soak) for each in MORE_SHAPES)]
)
def test_an_exact_hit_on_an_engine_with_empty_tiers(forked, best_place, tmp_path, shape):
    build, options = (SHAPES | MORE_SHAPES)[shape]
    model = build(tmp_path / build.__name__)
    right, served = forked(without_kvtier, model, options)
    given = model, options, best_place.settings(), best_place.gate.env if best_place.gate else {}
    _, first = forked(with_a_bucket, *given)
    answer, second = forked(with_a_bucket, *given)
    assert first["stored_blocks:remote"] and "hit_tokens:remote" not in first
    assert answer == right and second["hit_tokens:remote"] == served["device"] >= 512
    assert "remote_requests:write" not in second


BURST = [models.prompt(600, seed) for seed in range(50)]


def answer_burst(model, settings=None, env=None):
    """Without settings, the answers after a device hit of two spans. No patience is added."""
    from vllm import LLM, SamplingParams

    os.environ.update(env or {})
    transfer = settings and connector(host_size="64MiB", **settings)
    # Each request is computed alone, since a batch's shape can change the last bit of a result.
    llm = LLM(model, kv_transfer_config=transfer, max_num_seqs=1, **ROOMY)
    sampling = SamplingParams(temperature=0, max_tokens=4, logprobs=1, detokenize=False)

    def answer(prompts):
        given = [{"prompt_token_ids": tokens} for tokens in prompts]
        outputs = llm.generate(given, sampling, use_tqdm=False)
        return [
            (o.num_cached_tokens, list(o.outputs[0].token_ids), o.outputs[0].cumulative_logprob)
            for o in outputs
        ]

    if not settings:
        return [answer([tokens[:513], tokens])[1] for tokens in BURST], None
    answers = answer([tokens[:513] for tokens in BURST] if settings["remote_size"] else BURST)
    assert not settings["remote_size"] or wait_until_stored(llm)
    return answers, Inside.of(llm).stats.totals


@pytest.mark.soak
def test_a_new_engine_loads_a_burst_from_a_slow_bucket_exactly(forked, on_s3, tmp_path):
    model = models.llama(tmp_path / "model")
    right, _ = forked(answer_burst, model)
    forked(answer_burst, model, on_s3.settings(remote_size="1GiB"), on_s3.gate.env)
    on_s3.gate.latency, on_s3.gate.straggling = 0.03, 0.2
    reader = on_s3.settings(remote_mode="read-only", remote_size=None)
    answers, counts = forked(answer_burst, model, reader, on_s3.gate.env)
    assert answers == right and counts["hit_tokens:remote"] == 50 * 512


@pytest.mark.soak
def test_a_ray_job_fills_a_bucket_for_a_fresh_server(minio, tmp_path):
    model = models.llama(tmp_path / "model")
    documents = tmp_path / "texts"
    key = tmp_path / "key"
    documents.mkdir()
    for number in range(4):
        (documents / f"{number}.txt").write_text(document(number))
    key.write_text("5e" * 32)
    url = "s3://bucket/precomputed"
    env = s3.environment(minio.endpoint)
    with minio.inside(), Cluster(1, isolated=False, **env) as ray:
        job = model, documents, url, "--key-file", key, "--workers=1", *JOB
        assert "Stored 4 documents" in ray.run(EXAMPLES / "precompute.py", *job)
    transfer = connector(
        remote_url=url, remote_mode="read-only", remote_key_file=str(key), host_size="32MiB"
    )
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in SMALL.items()]
    with minio.inside(), Server(model, *flags, "--kv-transfer-config", transfer, env=env) as server:
        for number in range(4):  # A busy machine can make a lookup late.
            tokens = server.post("/tokenize", {"prompt": document(number)})["tokens"]
            if (answer := server.complete(tokens)).cached_tokens:
                break
        server.complete(tokens[:257], max_tokens=1, cache_salt="computed")
        assert server.complete(tokens, cache_salt="computed") == answer
        eventually(lambda: server.metric("vllm:kvtier_hit_tokens", tier="remote") == 256)
        (shown,) = reported("top", server.url)["engines"]
        assert shown["tiers"]["remote"]["hit_tokens"] == 256 and shown["remote_state"] == "ready"
