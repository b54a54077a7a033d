"""`kvtier demo`, as a user runs it."""

import json
import subprocess

import pytest
from huggingface_hub import hf_hub_download

from kvtier.cli._demo.server import MODEL
from tests.engines import engine_env
from tests.operations.support import KVTIER

FILES = "config.json generation_config.json model.safetensors tokenizer.json tokenizer_config.json"


@pytest.mark.slow
def test_the_demo_gets_one_answer_from_every_tier():
    for name in FILES.split():  # By name, as not every mirror of the hub can list a commit's files.
        hf_hub_download(MODEL, name)
    env = engine_env(OMP_NUM_THREADS="2")
    demo = subprocess.run([KVTIER, "demo", "--json"], env=env, stdout=subprocess.PIPE, check=True)
    result = json.loads(demo.stdout)
    cold, *hits = result["asked"]
    assert {stop["answer"] for stop in result["asked"]} == {cold["answer"]}
    assert "Biscuit" in cold["answer"] and sum(cold["served"].values()) < 100
    tiers = [max(stop["served"], key=stop["served"].get) for stop in hits]
    assert tiers == ["device", "host", "disk", "disk"]
    assert {sum(stop["served"].values()) for stop in hits} == {992}
    assert result["events"]["created"] == 2 and result["events"]["stored"] > 0
