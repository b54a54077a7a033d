"""Pools on a real cluster of two nodes, with toy engines."""

import contextlib

import psutil
import pytest

from kvtier.tiering._interfaces import NoHit
from kvtier.tiering._ledger.table import DISK, HOST
from kvtier.tiering._peer import source as peers
from kvtier.tiering._scheduler.lookup import Hit
from tests.cluster.nodes import eventually
from tests.cluster.toy import HYBRID, Text, await_spread, blocks_by_source
from tests.engines import alive
from tests.inside import tokens_by_source
from tests.operations.support import kvtier

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    """So that a busy machine does not turn hits into misses."""
    monkeypatch.setattr(peers, "LOOKUP_SECONDS", 2.0)
    monkeypatch.setattr(peers, "_AVOID_SECONDS", 0.0)


@pytest.fixture(scope="module")
def pair(cluster, toys, tmp_path_factory):
    with toys() as start:
        disk = {"disk_path": tmp_path_factory.mktemp("disk"), "disk_size": "32MiB"}
        pair = start(0, pool="p", **disk), start(1, pool="p", host_size="1MiB")
        await_spread(cluster, *pair)
        yield pair


@pytest.fixture
def a(pair):
    pair[0].await_peers()
    return pair[0]


@pytest.fixture
def b(pair):
    pair[1].await_peers()
    return pair[1]


def peer_tokens(hit):
    return tokens_by_source(hit).get("peer", 0)


def borrowed(toy, text, tokens=None):
    """Load until the directory has heard of all of it."""
    tokens = tokens or text.prompt_tokens
    return eventually(
        lambda: (hit := toy.load(text)) and peer_tokens(hit) and hit.end == tokens and hit
    )


def offered(toy, text):
    def whole():
        hit = toy.look_up(text)
        return isinstance(hit, Hit) and hit.end == text.prompt_tokens and hit

    return eventually(whole)


@contextlib.contextmanager
def frozen(process):
    process.suspend()
    try:
        yield
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.resume()


def test_each_actor_is_on_its_workers_node(cluster, a, b):
    assert a.actor() in cluster.nodes[0].processes("ray::Flusher")
    assert b.actor() in cluster.nodes[1].processes("ray::Flusher")


def test_an_idle_engine_lends_what_only_its_device_holds(a, b):
    text = b.compute(Text(1600))  # It is more than the host tier lends at once.
    assert b.level("held_bytes:cpu") == 0
    assert peer_tokens(borrowed(a, text)) == 1600
    assert a.count("hit_tokens:peer") >= 1600 and b.count("lent_blocks:") >= 100
    eventually(lambda: not b.inside.ledger.host.pinned())


@pytest.mark.parametrize("tier", [HOST, DISK])
def test_blocks_are_lent_from_each_tier(a, b, tier):
    text = a.compute(Text())
    assert a.flush()
    a.inside.forget(tier ^ (HOST | DISK))
    assert a.inside.ledger.states.tiers[a.inside.ledger.blocks.find(text.keys(0)[0])] == tier
    assert peer_tokens(borrowed(b, text)) == 320


def test_a_peer_lengthens_a_local_hit(a, b):
    long = a.compute(Text(640))
    b.compute(Text(160, long.name))
    hit = borrowed(b, long)
    assert (blocks_by_source(hit)["cpu"], peer_tokens(hit)) == (10, 480)


def test_what_is_not_to_be_stored_is_not_lent(a, b):
    secret = a.compute(Text(), store=False)
    borrowed(b, a.compute(Text()))
    assert b.look_up(secret) is NoHit.MISS
    assert a.inside.run(a.inside.tiers["peer"].server.lend(secret.keys(0))) is None


def test_a_short_prompt_does_not_wait(a, b):
    text = a.compute(Text(peers.LEAST_TOKENS - 16))
    assert b.look_up(text) is NoHit.MISS
    assert not b.request.attempts.deferrals and not b.request.attempts.scratch


def test_a_stale_entry_is_a_miss_and_is_struck_off(a, b):
    text = b.compute(Text())
    hit = offered(a, text)
    faults = a.count("faults:peer")
    b.inside.forget()
    assert a.load(text, hit) is None
    assert a.count("faults:peer") == faults
    eventually(lambda: a.look_up(text) is NoHit.MISS)


def test_a_damaged_record_is_not_lent(a, b):
    text = a.compute(Text())
    assert a.flush()
    hit = offered(b, text)
    ledger = a.inside.ledger
    a.inside.forget()
    disk = a.ranks[0]._loader._sources["disk"][0]
    disk.shard.store.erase([ledger.disk.slot[ledger.blocks.find(text.keys(0)[15])]])
    assert b.load(text, hit) is None
    eventually(lambda: a.count("faults:checksum") == 1)
    borrowed(b, text, 15 * 16)


def test_a_frozen_peer_is_a_miss_and_its_late_answer_spoils_nothing(a, b):
    text = a.compute(Text())
    hit = offered(b, text)
    faults = b.count("faults:peer")
    with frozen(a.actor()):
        assert b.load(text, hit) is None
    assert b.count("faults:peer") == faults + 1
    borrowed(b, a.compute(Text()))


def test_staging_is_kept_for_a_frozen_transport(a, b):
    text = a.compute(Text())
    hit = offered(b, text)
    lanes = b.ranks[0]._loader._sources["peer"][1]
    free = len(lanes._free)
    with frozen(b.actor()):
        assert b.load(text, hit) is None
        assert len(lanes._free) == 0
    eventually(lambda: len(lanes._free) == free)
    borrowed(b, a.compute(Text()))


def test_a_frozen_partition_is_a_miss(cluster, a, b, monkeypatch):
    text = a.compute(Text())
    offered(b, text)
    monkeypatch.setattr(peers, "LOOKUP_SECONDS", 0.1)
    with frozen(cluster.processes("ray::Directory")[0]):
        assert b.look_up(text) is NoHit.MISS
        b.await_peers(0)
    assert b.count("late_lookups:")


def test_a_killed_partition_is_rebuilt(cluster, a, b):
    text = a.compute(Text())
    borrowed(b, text)
    faults = b.count("faults:pool")
    cluster.processes("ray::Directory")[0].kill()
    eventually(lambda: b.count("faults:pool") > faults)
    await_spread(cluster, a, b)
    borrowed(b, text)


def test_a_reset_leaves_the_pool(a, b):
    theirs = b.compute(Text())
    ours = a.compute(Text())
    offered(a, theirs)
    hit = offered(b, ours)
    a.cache.reset()
    assert a.look_up(theirs) is NoHit.MISS
    assert b.load(ours, hit) is None
    b.await_peers(0)


def test_hybrid_ranks_and_strangers(cluster, toys):
    before = set(cluster.processes("ray::Directory"))
    with toys() as start:
        options = {"shape": HYBRID, "copies": ("0", "0", "1"), "pool": "p"}
        a = start(0, **options)
        b = start(1, **options)
        await_spread(cluster, a, b, others=before)
        text = a.compute(Text(640, shape=HYBRID))
        b.compute(Text(160, text.name, HYBRID))
        hit = borrowed(b, text)
        # Of the local hit only the full group is of use, as the window and state have moved on.
        assert blocks_by_source(hit) == {"cpu": 10, "peer": 30 + 3 + 1}
        # The peer has a prompt's full group, but no window and no state where the prompt leaves it.
        lost = a.compute(Text(640, shape=HYBRID))
        offloader = a.inside.offloader
        states = a.inside.ledger.blocks.known(lost.keys(2))
        a.inside.arrange(offloader.lose, [offloader._on_device.block_of[row] for row in states])
        eventually(lambda: b.look_up(lost) is NoHit.MISS and b.request.junction == 640)
        # A request that vLLM could not place is looked up again, and must keep its junction.
        assert b.cache.lookup(b.request, 0, 640) == 0 and b.request.junction == 640
        # Engines of another fingerprint have been in a pool of this name all along.
        assert b.level("peers:") == 1
        partitions = set(cluster.processes("ray::Directory")) - before
    assert len(partitions) == 4
    eventually(lambda: not any(map(alive, partitions)))


def test_check_tries_the_clusters_token(cluster, monkeypatch):
    settings = {"host_size": "1MiB", "pool": "p", "ray_address": cluster.address}
    with cluster.nodes[1].inside():
        assert "lets this engine in" in kvtier("check", settings).stdout
        for name, value in (("RAY_AUTH_TOKEN", "5e" * 32), ("RAY_AUTH_MODE", "disabled")):
            monkeypatch.setenv(name, value)
            refused = kvtier("check", settings)
            assert refused.exit_code == 1 and "RAY_AUTH_TOKEN" in refused.stdout, refused.stdout
