import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest
import zmq

from kvtier.events._key_file import write_key
from kvtier.events._publisher import Publisher

from .support import ToyCache, wait_for


@pytest.fixture
def cache():
    return ToyCache()


@pytest.fixture
def keys(tmp_path):
    """Two key files by name. `None` stands for no key."""
    for name in "ours", "other":
        write_key(tmp_path / name)
    return {"ours": tmp_path / "ours", "other": tmp_path / "other", None: None}


@pytest.fixture
def publish():
    """Starts publishers, each of which has taken all that its source had."""
    with ExitStack() as stack:

        def start(source, endpoint="tcp://127.0.0.1:0", **options):
            publisher = Publisher(endpoint, source, engine_id="engine", **options)
            stack.callback(publisher.close)
            wait_for(lambda: publisher.counts()["batches"] and not source.queue)
            return publisher

        yield start


@pytest.fixture
def open_socket():
    context = zmq.Context()
    context.rcvtimeo = 20_000
    sockets = []

    def make(kind):
        sockets.append(context.socket(kind))
        return sockets[-1]

    yield make
    context.destroy(linger=0)


@pytest.fixture
def folder():
    """pytest's own folders can be too long for a socket's path."""
    with tempfile.TemporaryDirectory() as path:
        yield Path(path)
