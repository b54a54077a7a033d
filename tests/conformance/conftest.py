import gc
import os

import pytest

from .trial import Trial


@pytest.fixture(scope="package", autouse=True)
def _quick_collections():
    gc.freeze()  # Otherwise each full collection walks all of vLLM and torch.
    yield
    gc.unfreeze()


@pytest.fixture(autouse=True)
def _usual_umask():
    """A stricter one would hide a tier that leaves its files open to others."""
    before = os.umask(0o022)
    yield
    os.umask(before)


@pytest.fixture
def trial(request, tmp_path):
    with Trial(request.param, tmp_path) as trial:
        yield trial


@pytest.fixture(autouse=True)
def _no_syncs(monkeypatch):
    """No power is lost here, and waiting for the drive would take most of the time."""
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
