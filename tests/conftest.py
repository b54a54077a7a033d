import os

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
