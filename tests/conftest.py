import os
import tarfile
from pathlib import Path

import pytest

# vLLM and Ray report usage and look for an outward address unless told not to.
os.environ.update(
    VLLM_NO_USAGE_STATS="1",
    VLLM_HOST_IP="127.0.0.1",
    RAY_USAGE_STATS_ENABLED="0",
    HF_HUB_DISABLE_TELEMETRY="1",
)


@pytest.fixture(scope="session")
def forked():
    from tests.forked import Forker

    forker = Forker()
    yield forker
    forker.close()


@pytest.fixture(scope="session")
def released(tmp_path_factory):
    """A folder for PYTHONPATH, with the source of the first release."""
    with tarfile.open(Path(__file__).parent / "data" / "release-1.tar.xz") as source:
        source.extractall(folder := tmp_path_factory.mktemp("released"), filter="data")
    return folder
