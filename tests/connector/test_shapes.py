"""Each model shape and engine mode on a real engine, through `LLM`, against one without kvtier."""

import os
import shutil

import pytest

from kvtier.kv_connector import wait_until_stored
from tests import models
from tests.offline import Follower, Offline, connector
from tests.stores import shards_in

pytestmark = pytest.mark.slow

PROMPT = models.prompt(200)
# It leaves the prompt after a first request of 100 tokens, where a recurrent state was kept.
EARLY, DIVERGED = PROMPT[:100], PROMPT[:110] + models.prompt(60, seed=1)

SHAPES = {
    "full attention": (models.llama, {}),
    "blocks of 64, no async scheduling, chunked prefill": (
        models.llama,
        {
            "block_size": 64,
            "num_gpu_blocks_override": 12,
            "async_scheduling": False,
            "max_num_batched_tokens": 48,
            "max_num_seqs": 4,
        },
    ),
    "window and full": (models.gemma3, {}),
    "window only": (models.sliding_window, {}),
    "lfm2": (models.lfm2, {}),
    "mamba2": (models.mamba2, {}),
    "n-gram speculation": (models.llama, {"speculative_config": models.NGRAM}),
    "tensor parallel": (models.llama, {"tensor_parallel_size": 2}),
    "pipeline parallel": (models.llama, {"pipeline_parallel_size": 2}),
    "mla, tensor parallel": (models.mla, {"tensor_parallel_size": 2}),
    "mla, decode context parallel": (
        models.mla,
        {"tensor_parallel_size": 2, "decode_context_parallel_size": 2, "block_size": 16},
    ),
}


def tiers(folder, **settings):
    return connector(
        **{
            "host_size": "3MiB",
            "disk_path": f"{folder}/kv",
            "disk_size": "64MiB",
            "flush": "thread",
            "policy": "lru",
            "events_endpoint": f"ipc://@kvtier-test-{os.getpid()}",
        }
        | settings
    )


def follow(transfer):
    return Follower(transfer["kv_connector_extra_config"]["events_endpoint"])


def without_kvtier(model, options):
    engine = Offline(model, **options)
    engine.ask(EARLY)
    engine.ask(PROMPT)
    return [engine.ask(PROMPT), engine.ask(DIVERGED)]


def from_host(model, options, folder):
    engine = Offline(model, transfer := tiers(folder), **options)
    follower = follow(transfer)
    engine.ask(EARLY)
    engine.ask(PROMPT)
    assert wait_until_stored(engine.llm)
    for _ in range(40):
        engine.fill()
        if all(list(follower.predict(each, quiet=0.02)) == ["host"] for each in (PROMPT, DIVERGED)):
            break
    engine.fill()  # The index gives each token's best tier, and not each block's.
    predicted = follower.predict(PROMPT)
    return [*engine.ask(PROMPT), predicted]


def from_disk(model, options, folder):
    engine = Offline(model, transfer := tiers(folder), **options)
    follower, results = follow(transfer), []
    for prompt in (DIVERGED, PROMPT):
        predicted = follower.predict(prompt)
        results.append([*engine.ask(prompt), predicted])
        assert engine.llm.reset_prefix_cache()
    return results


MARKS = {
    "window and full": pytest.mark.every_release,
    "window only": pytest.mark.soak,
    "mamba2": pytest.mark.soak,
    "n-gram speculation": pytest.mark.soak,
    "pipeline parallel": pytest.mark.soak,
    "mla, tensor parallel": pytest.mark.soak,
    "mla, decode context parallel": pytest.mark.soak,
}


@pytest.mark.parametrize("shape", [pytest.param(s, marks=MARKS.get(s, ())) for s in SHAPES])
def test_hits_are_exact_and_predicted(forked, tmp_path, shape):
    build, options = SHAPES[shape]
    model = build(tmp_path / "model")
    repeated, diverged = forked(without_kvtier, model, options)
    results = [forked(from_host, model, options, tmp_path)]
    # A copy of the weights somewhere else is the same model.
    moved = shutil.copytree(model, tmp_path / "elsewhere", copy_function=shutil.copy)
    results += forked(from_disk, moved, options, tmp_path)

    expected = [("host", repeated), ("disk", diverged), ("disk", repeated)]
    for (answer, served, predicted), (tier, (right, cached)) in zip(results, expected, strict=True):
        assert answer == right
        assert served == predicted == {tier: cached["device"]}
    ranks = options.get("tensor_parallel_size", 1) * options.get("pipeline_parallel_size", 1)
    is_stored_once = shape == "mla, tensor parallel"
    assert len(shards_in(tmp_path / "kv")) == (1 if is_stored_once else ranks)
    if "decode_context_parallel_size" in options:  # The CPU host computes it in another way.
        (alone, _), _ = forked(without_kvtier, model, {})
        assert [token for token, _ in repeated[0]] == [token for token, _ in alone]
        assert [p for _, p in repeated[0]] == pytest.approx([p for _, p in alone], abs=1e-3)


FINE = {"block_size": 64, "prefix_match_unit": 16, "max_model_len": 512}
FINE_HITS = {40: 32, 215: 208, 250: 240, 370: 368}


def hits_inside_blocks(model, folder, source):
    engine = Offline(model, tiers(folder, host_size="32MiB") if folder else None, **FINE)
    prompts = [models.prompt(length, seed=length) for length in FINE_HITS]
    for prompt in prompts if source != "disk" else ():
        engine.ask(prompt, max_tokens=20)
    if source == "host":
        assert wait_until_stored(engine.llm) and engine.llm.reset_prefix_cache()
    return [engine.ask(prompt) for prompt in prompts]


@pytest.mark.parametrize(
    "build", [pytest.param(models.lfm2, marks=pytest.mark.soak), models.mamba2]
)
def test_a_hit_can_end_inside_a_block(forked, tmp_path, build):
    model = build(tmp_path / "model")
    right = [answer for answer, _ in forked(hits_inside_blocks, model, None, "device")]
    for source in ("host", "disk"):
        answers, served = zip(*forked(hits_inside_blocks, model, tmp_path, source), strict=True)
        assert list(answers) == right
        assert list(served) == [{source: tokens} for tokens in FINE_HITS.values()]


def with_adapters(model, folder, cached):
    from vllm.lora.request import LoRARequest

    engine = Offline(model, tiers(folder) if cached else None, enable_lora=True)
    asks = [
        {},
        {"salt": "tenant"},
        *({"lora": LoRARequest(n, i, f"{folder}/{n}")} for i, n in enumerate("ab", 1)),
    ]
    first = [engine.ask(PROMPT, **ask) for ask in asks]
    if cached:
        engine.fill(5)
        assert wait_until_stored(engine.llm)
    return first, [engine.ask(PROMPT, **ask) for ask in asks]


def test_an_adapter_hits_only_itself_also_when_its_files_change(forked, tmp_path):
    model = models.llama(tmp_path / "model")
    for seed, name in enumerate("ab"):
        models.lora(tmp_path / name, model, seed)
    _, plain = forked(with_adapters, model, tmp_path, False)
    cold, warm = forked(with_adapters, model, tmp_path, True)
    assert len({str(answer) for answer, _ in plain}) == 3
    assert [served for _, served in cold] == [{}] * 4
    assert warm == [[answer, {"host": 192}] for answer, _ in plain]

    models.lora(tmp_path / "a", model, seed=1)  # It is now a copy of b.
    restarted, _ = forked(with_adapters, model, tmp_path, True)
    expected = [{"disk": 192}, {"disk": 192}, {}, {"disk": 192}]
    assert [served for _, served in restarted] == expected, forked.log
    assert restarted[2][0] == cold[3][0]
    assert restarted[3][0] == plain[3][0]


def swapped_in_place(model, folder):
    """Gives the conversation so far. Its adapter is replaced in the middle of the answer."""
    from vllm import SamplingParams
    from vllm.lora.request import LoRARequest

    offline = Offline(model, tiers(folder), enable_lora=True)
    engine, outputs = offline.llm.llm_engine, []
    sampling = SamplingParams(temperature=0, max_tokens=30, ignore_eos=True)
    first = LoRARequest("policy", 1, f"{folder}/a")
    engine.add_request("talk", {"prompt_token_ids": PROMPT}, sampling, lora_request=first)
    while not outputs or len(outputs[0].outputs[0].token_ids) < 3:
        outputs = engine.step() or outputs
    assert engine.add_lora(LoRARequest("policy", 1, f"{folder}/b", load_inplace=True))
    while engine.has_unfinished_requests():
        outputs = engine.step() or outputs
    assert wait_until_stored(offline.llm)
    return PROMPT + list(outputs[0].outputs[0].token_ids)


def next_turn(model, folder, talk, cached):
    from vllm.lora.request import LoRARequest

    engine = Offline(model, tiers(folder) if cached else None, enable_lora=True)
    lora = LoRARequest("policy", 1, f"{folder}/a")
    if not cached:
        engine.ask(PROMPT, lora=lora)
    return engine.ask(talk, lora=lora)


def test_kv_from_an_adapter_swapped_in_place_is_not_stored_as_the_old_ones(forked, tmp_path):
    model = models.llama(tmp_path / "model")
    for seed, name in enumerate("ab"):
        models.lora(tmp_path / name, model, seed)
    talk = forked(swapped_in_place, model, tmp_path)
    right, _ = forked(next_turn, model, tmp_path, talk, False)
    assert forked(next_turn, model, tmp_path, talk, True) == [right, {"disk": 192}], forked.log


def inside_multi_connector(model, folder, policy):
    example = {
        "kv_connector": "ExampleConnector",
        "kv_role": "kv_both",
        "kv_connector_extra_config": {"shared_storage_path": f"{folder}/example"},
    }
    transfer = {
        "kv_connector": "MultiConnector",
        "kv_role": "kv_both",
        "kv_load_failure_policy": policy,
        "kv_connector_extra_config": {"connectors": [tiers(folder), example]},
    }
    engine = Offline(model, transfer)
    engine.ask(PROMPT)
    results = []
    for prompts in (5, 20):
        for _ in range(prompts):  # A burst that outruns the drive would lose blocks.
            engine.fill()
            assert wait_until_stored(engine.llm)
        results.append(engine.ask(PROMPT))
    return results


def test_beside_another_connector(forked, tmp_path):
    model = models.llama(tmp_path / "model")
    (right, _), _ = forked(without_kvtier, model, {})
    results = forked(inside_multi_connector, model, tmp_path, "recompute")
    assert results == [[right, {"host": 192}], [right, {"disk": 192}]]
    assert os.listdir(tmp_path / "example")
    with pytest.raises(AssertionError, match='add "kv_load_failure_policy": "recompute"'):
        forked(inside_multi_connector, model, tmp_path, "fail")


def start(model, settings, options):
    Offline(model, connector(**settings), **options)


@pytest.mark.parametrize(
    ("settings", "options", "message"),
    [
        ({"host_sise": "1GiB"}, {}, "unknown setting 'host_sise': did you mean host_size?"),
        ({"host_size": "900TiB"}, {}, "host_size needs 900TiB, but only"),
        (
            {"pool": "any"},
            {"load_format": "tensorizer", "model_loader_extra_config": {"tensorizer_uri": "none"}},
            "--load-format tensorizer does not show which files it reads",
        ),
        ({}, {"enable_prefix_caching": False}, "cannot serve an engine without prefix caching"),
    ],
)
def test_what_cannot_work_stops_the_start(forked, tmp_path, settings, options, message):
    with pytest.raises(AssertionError) as failure:
        forked(start, models.llama(tmp_path), settings, options)
    assert message in str(failure.value)
    assert ("Loading weights took" in forked.log) == ("900TiB" in message)
