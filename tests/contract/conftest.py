"""What kvtier relies on in vLLM, where no public interface promises it.

Each test imports what it needs by itself and none uses the simulation, so one broken assumption
fails one test. A test that finds several puts each on a line of its message.
"""

from pathlib import Path

import pytest


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.parent == Path(__file__).parent:
            item.add_marker(pytest.mark.every_release)
