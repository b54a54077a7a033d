import contextlib
import gc
import itertools

import pytest

from .engine import Rig


@pytest.fixture(scope="package", autouse=True)
def _quick_collections():
    gc.freeze()  # Or each full collection walks all of vLLM and torch.
    yield
    gc.unfreeze()


@pytest.fixture
def start(tmp_path):
    """Starts a rig in a folder of its own, and stops those before unless it is beside one.

    With `sharing`, it starts beside that rig and in its folder.
    """
    numbers = itertools.count()
    with contextlib.ExitStack() as running:

        def start(setup, seed=0, sharing=None, **options):
            if sharing:
                rig = Rig(setup, sharing.folder, beside=sharing, **options)
                rig.audit.is_alone = sharing.audit.is_alone = False
                return running.enter_context(rig)
            if "beside" not in options:
                running.close()
            return running.enter_context(Rig(setup, tmp_path / str(next(numbers)), seed, **options))

        yield start
        # A planted bug can leave work queued that would only fail again.
        running.__exit__(AssertionError, None, None)
