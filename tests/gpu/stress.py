"""The copy tests, and a transfer larger than any that has crashed a driver."""

import random
from collections import Counter

import pytest
import torch

from kvtier.tiering._config.budget import blocks_in_a_piece
from kvtier.tiering._runtime.messages import Moves
from kvtier.tiering._worker.arena import Arena
from kvtier.tiering._worker.copy.device import TorchDevice

LAYERS, BLOCKS = 80, 2500


def copy_tests(run):
    outcomes = Counter()

    class Counting:
        def pytest_runtest_logreport(self, report):
            if report.when == "call" or not report.passed:
                outcomes[report.outcome + " on the GPU" * ("cuda" in report.nodeid)] += 1

    files = "tests/tiering/test_copies.py", "tests/connector/test_weight_watch.py"
    status = pytest.main(["-q", "-p", "no:cacheprovider", *files], [Counting()])
    run.figures.update(outcomes)
    assert status == 0, f"pytest {' '.join(files)}: {dict(outcomes)}"
    assert outcomes["passed on the GPU"] or not run.gpu


def many_copies(run):
    """200,000 copies each way, as for a hit of 160,000 tokens on 80 layers."""
    page, repeats = run.size((4096, 20), (256, 2))
    cache = torch.empty((LAYERS, BLOCKS, page), dtype=torch.uint8, device=run.device)
    chance, piece_blocks = random.Random(0), blocks_in_a_piece(LAYERS * page, BLOCKS)
    for setting, expected in run.size({"dma": "dma", "auto": "kernel"}, {"auto": "cpu"}).items():
        device = TorchDevice([cache.unbind()])
        path = device.attach(Arena.create(BLOCKS, LAYERS * page), setting, piece_blocks)
        assert path == expected, f"copy_path={setting} took the {path} path"
        device.pin(BLOCKS)
        stream = device.new_stream()
        for repeat in range(1, repeats + 1):
            sources, targets = (chance.sample(range(BLOCKS), BLOCKS) for _ in range(2))
            written = cache.random_(256)[:, sources]
            for copy, blocks in ((device.store, sources), (device.load, targets)):
                stream.wait(device.compute().record())
                for piece in Moves([0] * BLOCKS, blocks, list(range(BLOCKS))).pieces(piece_blocks):
                    copy(piece, stream)
                stream.record().synchronize()
            assert torch.equal(cache[:, targets], written), f"wrong bytes by the {path} path"
            run.figures[path] = {"copies each way": LAYERS * BLOCKS, "repeats": repeat}
        device.close()
