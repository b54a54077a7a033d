"""The directory as a pool's nodes come and go, with toy engines."""

import contextlib

import pytest

from kvtier.tiering._peer import source as peers
from tests.cluster.nodes import Cluster, eventually
from tests.cluster.toy import Text, Toy, await_spread
from tests.inside import tokens_by_source

pytestmark = pytest.mark.slow

_STATUS = """
import sys
from ray.autoscaler.v2.sdk import get_cluster_status
status = get_cluster_status(sys.argv[1])
print(*(node.node_id for node in status.idle_nodes))
"""


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    monkeypatch.setattr(peers, "LOOKUP_SECONDS", 2.0)


def is_idle(cluster, node_id):
    """As Ray's autoscaler sees it."""
    return node_id in cluster.run("-c", _STATUS, cluster.address).split()


def await_peer_hit(toy, text):
    eventually(lambda: (hit := toy.load(text)) and tokens_by_source(hit) == {"peer": 320})


@pytest.mark.soak
def test_partitions_spread_and_leave_a_node_with_its_engines(cluster, toys):
    node = cluster.node_ids()[1]
    eventually(lambda: cluster.partitions() == [0, 0])
    with toys() as start:
        with toys() as start_first:
            first = start_first(1, pool="moving")
            text = first.compute(Text())
            eventually(lambda: cluster.partitions() == [0, 4])
            second = start(0, pool="moving")
            await_spread(cluster, first, second)
            await_peer_hit(second, text)
            text = second.compute(Text())
            assert not is_idle(cluster, node) and not first.count("faults:pool")
        eventually(lambda: cluster.partitions() == [4, 0])
        eventually(lambda: is_idle(cluster, node))
        # The pool has lived on, and its directory lists what it did before.
        await_peer_hit(start(0, pool="moving"), text)
        assert not second.count("faults:pool") and is_idle(cluster, node)


@pytest.mark.soak
def test_the_pool_outlives_a_lost_node(monkeypatch):
    with Cluster(3) as cluster, contextlib.ExitStack() as stack:
        if not cluster.isolated:
            pytest.skip("on loopback, these engines would all choose one node")
        for name, value in cluster.env.items():
            monkeypatch.setenv(name, value)
        toys = []
        for node in cluster.nodes:
            with node.inside():
                toys.append(stack.enter_context(Toy(ray_address=cluster.address, pool="p")))
        eventually(lambda: sorted(cluster.partitions()) == [1, 1, 2], 240)
        a, b, _ = toys
        text = a.compute(Text())
        cluster.nodes[2].kill()
        eventually(lambda: cluster.partitions() == [2, 2, 0], 240)
        await_peer_hit(b, text)
