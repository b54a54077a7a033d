"""Real engines whose weights change in place, or whose KV comes from where kvtier cannot see."""

import threading
from pathlib import Path
from types import SimpleNamespace

import pytest

from kvtier.kv_connector import wait_until_stored
from tests import models
from tests.connector.test_nixl import multi
from tests.connector.test_shapes import PROMPT, tiers
from tests.offline import Offline

pytestmark = pytest.mark.slow

OTHER = models.prompt(200, seed=2)


def load_weights(engine, folder):
    """As trainers do, with no call that kvtier hooks."""
    from safetensors.torch import load_file

    weights = load_file(Path(folder, "model.safetensors"))
    engine.llm.apply_model(lambda model: bool(model.load_weights(weights.items())))


def answers(model, folder=None):
    """For each prompt, its first answer with that one's sources, and then a repeat's answer."""
    engine = Offline(model, tiers(folder) if folder else None)
    return [[*engine.ask(prompt), engine.ask(prompt)[0]] for prompt in (PROMPT, OTHER)]


def train(model, newer, folder):
    engine = Offline(model, tiers(folder))
    engine.ask(PROMPT)
    assert wait_until_stored(engine.llm)
    load_weights(engine, newer)
    engine.ask(OTHER)  # Before any reset, and before any check can have seen the change.
    assert engine.llm.reset_prefix_cache()
    first = engine.ask(PROMPT)
    engine.fill(5)
    again = engine.ask(PROMPT)
    assert not wait_until_stored(engine.llm, 5)
    return first, again


def evaluate_others(model, newer, folder):
    engine = Offline(model, tiers(folder))
    engine.ask(PROMPT)
    assert wait_until_stored(engine.llm)
    load_weights(engine, newer)
    engine.ask(OTHER)
    load_weights(engine, model)
    wait_until_stored(engine.llm, 5)


def test_weights_that_change_in_place_reach_no_answer_and_no_store(forked, tmp_path):
    model, newer = (models.llama(tmp_path / f"model{seed}", seed) for seed in range(2))
    old, new = forked(answers, model), forked(answers, newer)
    first, again = forked(train, model, newer, tmp_path / "trained")
    assert first == new[0][:2] and first[0] != old[0][0]
    assert again == [new[0][2], {"host": 192}]
    assert "the weights have changed, as model." in forked.log

    forked(evaluate_others, model, newer, tmp_path / "restored")
    for folder in ("trained", "restored"):
        stored, computed = forked(answers, model, tmp_path / folder)
        assert stored[:2] == [old[0][2], {"disk": 192}]
        assert computed == old[1]


def adapters_come_and_go(model, folder):
    from vllm.lora.request import LoRARequest

    engine = Offline(model, tiers(folder), enable_lora=True, enable_sleep_mode=True)
    engine.ask(PROMPT)
    for number, name in enumerate("ab", 1):
        engine.ask(OTHER, lora=LoRARequest(name, number, f"{folder}/{name}"))
        engine.llm.llm_engine.remove_lora(number)
    engine.llm.sleep(2)
    engine.llm.wake_up()
    engine.llm.collective_rpc("reload_weights")
    return engine.ask(PROMPT)[1], wait_until_stored(engine.llm)


def test_adapters_a_sleep_and_the_same_weights_again_are_no_change(forked, tmp_path):
    model = models.llama(tmp_path / "model")
    for seed, name in enumerate("ab"):
        models.lora(tmp_path / name, model, seed)
    assert forked(adapters_come_and_go, model, tmp_path) == [{"host": 192}, True]


def rests_during_a_check(model, folder):
    """How often the engine rests while a request waits for a check, and while one only runs."""
    from kvtier.kv_connector._vllm import engine_core
    from kvtier.kv_connector._weights.watch import WeightWatch

    rests, has_rested = [], threading.Semaphore(0)
    engine_core.time = SimpleNamespace(sleep=lambda _: (rests.append(1), has_rested.release()))
    read = WeightWatch._read

    def read_after_three_rests(watch):
        WeightWatch._read = read
        assert all(has_rested.acquire(timeout=4) for _ in range(3))
        return read(watch)

    WeightWatch._read = read_after_three_rests
    engine = Offline(model, tiers(folder))
    engine.ask(PROMPT)
    waiting = len(rests)
    engine.ask(OTHER, max_tokens=20)
    return waiting, len(rests) - waiting


def test_an_engine_in_its_callers_process_leaves_time_for_a_check(forked, tmp_path):
    waiting, running = forked(rests_during_a_check, models.llama(tmp_path / "model"), tmp_path)
    assert waiting >= 3
    assert running == 0


def beside_another(model, folder, with_kvtier):
    example = {
        "kv_connector": "ExampleConnector",
        "kv_role": "kv_both",
        "kv_connector_extra_config": {"shared_storage_path": f"{folder}/example"},
    }
    engine = Offline(model, multi(example, tiers(folder)) if with_kvtier else example)
    brought, _ = engine.ask(PROMPT)
    if with_kvtier:
        assert engine.ask(PROMPT + OTHER[:40])[1] == {"device": 192}
        engine.ask(OTHER)
        assert wait_until_stored(engine.llm)
    return brought


def longer_answer(model, folder):
    return Offline(model, tiers(folder)).ask(PROMPT + OTHER[:40])[1]


def test_what_another_connector_brought_is_not_stored(forked, tmp_path):
    model, foreign = (models.llama(tmp_path / f"model{seed}", seed) for seed in range(2))
    right = forked(answers, model)
    forked(beside_another, foreign, tmp_path, False)
    assert forked(beside_another, model, tmp_path, True) != right[0][0]
    computed, stored = forked(answers, model, tmp_path)
    assert computed == right[0] and stored[:2] == [right[1][2], {"disk": 192}]
    assert forked(longer_answer, model, tmp_path) == {"disk": 192}
