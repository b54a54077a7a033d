"""The pool's bookkeeping, without Ray."""

import pytest

from kvtier.tiering._build import ray_uses
from kvtier.tiering._config.settings import SetupError
from kvtier.tiering._ledger.table import GPU, HOST
from kvtier.tiering._peer import server
from kvtier.tiering._peer.directory import PARTITIONS, Table, to_take, unpack
from kvtier.tiering._peer.listing import PoolListing, digest
from kvtier.tiering._ray.launcher import cluster_address, require_cluster
from kvtier.tiering._registry import parse_settings
from tests.cluster.nodes import eventually
from tests.cluster.toy import Text, Toy


def table_of(**members):
    table = Table()
    for number, (name, blocks) in enumerate(members.items()):
        table.add_member(number, [name], 0.0)
        table.update(number, blocks, [], 0.0)
    return table


def found(table, asker, digests):
    return {holder.actors[0]: list(holder.held) for holder in table.find(asker, digests)}


def test_the_asker_hears_only_of_others():
    table = table_of(a=[1, 2], b=[1], c=[9])
    assert found(table, 1, [1, 2, 3]) == {"a": [1, 1, 0]}
    table.update(0, [], [2, 9], 1.0)
    assert found(table, 2, [1, 2]) == {"a": [1, 0], "b": [1, 0]}
    assert set(table.blocks) == {1, 9}


def test_the_longest_holder_is_found_in_a_crowd():
    table = table_of(**{f"short{number}": [1] for number in range(100)}, long=[1, 2])
    holders = found(table, 0, [1, 2])
    assert holders["long"] == [1, 1] and len(holders) == 4


def test_a_newcomer_never_inherits_blocks():
    table = table_of(a=[1, 2], b=[2])
    table.remove_member(0)
    table.add_member(7, ["early"], 0.0)
    list(table.sweep())
    table.add_member(8, ["late"], 0.0)
    assert found(table, 1, [1, 2]) == {}
    assert table.members[8].bit == 1 and set(table.blocks) == {2}


@pytest.mark.parametrize(
    ("nodes", "taken"),
    [("aaaa", [3, 2]), ("aabb", [3]), ("abac", [2]), ("aaah", [2]), ("aahb", []), ("abcd", [])],
)
def test_a_node_takes_partitions_only_from_one_with_two_more(nodes, taken):
    assert to_take(nodes, "h") == taken


def test_the_listing_follows_the_ledger():
    with Toy(host_size="256KiB", size=(40, 8192)) as toy:
        ledger = toy.inside.ledger
        told = set()
        listing = toy.inside.arrange(PoolListing, ledger, toy.manager.served_bits)
        secret = Text(64)
        texts = [Text(160) for _ in range(12)]

        def check():
            listing.catch_up(10_000)
            for partition in range(PARTITIONS):
                added, removed = map(unpack, listing.changes(partition))
                assert told.isdisjoint(added) and told.issuperset(removed)
                told.update(added)
                told.difference_update(removed)
            keys = (key for text in texts for key in text.keys(0))
            assert told == {digest(k) for k in keys if ledger.states.tiers[ledger.blocks.find(k)]}

        toy.compute(secret, store=False)
        for text in texts:
            toy.compute(text)
            toy.inside.arrange(check)
        assert told == {
            name for n in range(PARTITIONS) for name in unpack(listing.everything(n)[0])
        }


def test_grants_are_bounded_and_run_out(monkeypatch):
    monkeypatch.setattr(server, "GRANT_SECONDS", 2.0)
    with Toy(host_size="256KiB") as toy:
        inside = toy.inside
        keys = toy.compute(Text()).keys(0)
        parts = inside.parts
        host = inside.ledger.host
        account = parts.loans.open_account(server.HOST_SHARE)
        lender = server.PeerServer(
            parts.ledger, account, None, GPU | HOST, parts.tasks, parts.stats
        )
        grant = inside.run(lender.lend(keys))
        assert len(grant.buffers) == len(host.pinned()) == inside.workers.host.slots // 4
        eventually(lambda: not host.pinned())
        assert not inside.arrange(lender.give_back, grant.number, [])


def test_a_pool_needs_a_cluster(monkeypatch):
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    with pytest.raises(SetupError, match=r"pool='p' needs a Ray cluster.*set ray_address"):
        Toy(pool="p")


def test_a_client_address_is_refused_by_name_where_ray_would_be_used(monkeypatch, tmp_path):
    monkeypatch.setenv("RAY_ADDRESS", "ray://127.0.0.1:10001")
    disk = {"disk_path": tmp_path, "disk_size": "1MiB"}
    with pytest.raises(SetupError, match=r"ray_address='ray://127.0.0.1:1' is a Ray Client"):
        Toy(pool="p", ray_address="ray://127.0.0.1:1")
    with pytest.raises(SetupError, match=r"RAY_ADDRESS='ray://.*ray start.*flush to thread"):
        Toy(**disk)
    with pytest.raises(SetupError, match=r"'http://127.0.0.1:8265' is a URL"):
        Toy(pool="p", ray_address="http://127.0.0.1:8265")
    with Toy(**disk, flush="thread"), Toy():
        pass


def test_a_dashboards_address_in_the_environment_is_passed_over(monkeypatch, tmp_path):
    monkeypatch.setenv("RAY_ADDRESS", "http://127.0.0.1:8265")
    require_cluster(None, ray_uses(parse_settings({"disk_path": tmp_path, "disk_size": "1MiB"})))
    assert cluster_address(None) is None
    with pytest.raises(SetupError, match="needs a Ray cluster"):
        Toy(pool="p")
