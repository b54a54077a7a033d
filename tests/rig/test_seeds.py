"""A slice of the soak."""

import pytest

from . import scenario, soak
from .shapes import SHAPES

ON_EVERY_RELEASE = {
    *("full", "window and full", "chunked and full", "recurrent and full", "mla on two ranks"),
    *("a stage without a group", "eagle with a window", "a window that is replayed"),
    *("inner checkpoints, finer hashes", "recurrent, decode context parallel"),
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("seed", "shape"),
    [
        pytest.param(seed, shape, marks=[pytest.mark.every_release] * (shape in ON_EVERY_RELEASE))
        for seed, shape in enumerate(SHAPES)
    ],
)
def test_a_seeded_life(seed, shape, tmp_path):
    rig = scenario.run(seed, 400, shape, folder=tmp_path, fleet=False)
    assert rig.counts["requests"] and rig.counts["steps"] >= 400


@pytest.mark.slow
@pytest.mark.parametrize("seed", [2, 4, 6, 7, 8])
def test_a_seeded_fleet(seed, tmp_path):
    rig = scenario.run(seed, 500, audit_every=5, folder=tmp_path, fleet=True)
    assert rig.counts["requests"] and rig.counts["steps"] >= 500


def test_a_seed_replays_exactly(tmp_path):
    traces = [scenario.run(seed, 250, folder=tmp_path).trace.digest() for seed in (3, 3, 4)]
    assert traces[0] == traces[1] != traces[2]


def test_the_soak_names_a_seed_that_fails(monkeypatch, capsys):
    assert soak.main(["--seeds", "2", "--steps", "20"]) == 0
    monkeypatch.setattr(scenario.Life, "heal", lambda _: 1 / 0)
    assert soak.main(["--seed", "7", "--steps", "20"]) == 1
    assert "python -m tests.rig.soak --seed 7 --steps 20" in capsys.readouterr().out
