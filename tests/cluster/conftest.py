import contextlib
import os
from unittest import mock

import pytest

from tests import models
from tests.cluster.nodes import Cluster


@pytest.fixture(scope="package")
def cluster():
    with Cluster() as cluster, mock.patch.dict(os.environ, cluster.env):
        yield cluster


@pytest.fixture(scope="package")
def llama(tmp_path_factory):
    return models.llama(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="package")
def documents(tmp_path_factory):
    folder = tmp_path_factory.mktemp("documents")
    for number in range(4):
        (folder / f"{number}.txt").write_text(f"Document {number} says this. " * 14)
    return folder


@pytest.fixture(scope="package")
def toys(cluster):
    """`with toys() as start:` gives a function that starts a toy engine on a node."""
    from tests.cluster.toy import Toy

    # On loopback any node would do for any worker, so each is told its own.
    ids = [] if cluster.isolated else cluster.node_ids()

    @contextlib.contextmanager
    def toys():
        with contextlib.ExitStack() as stack:

            def start(node, **options):
                options["info"] = ({"ray_node": ids[node]} if ids else {}) | options.get("info", {})
                with cluster.nodes[node].inside():
                    return stack.enter_context(Toy(ray_address=cluster.address, **options))

            yield start

    return toys
