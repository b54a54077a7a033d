import errno
import os
import socket
import stat
from contextlib import suppress

import pytest

from kvtier.events import Subscriber
from kvtier.events._addresses import Target, connect_address
from kvtier.events._endpoints import check_endpoint, rank_endpoint

from .support import ToyCache, read_until


@pytest.mark.parametrize(
    ("endpoint", "rank", "expected"),
    [
        ("tcp://*:5557", 0, "tcp://*:5557"),
        ("tcp://[::1]:5557", 3, "tcp://[::1]:5560"),
        ("tcp://127.0.0.1:*", 3, "tcp://127.0.0.1:*"),
        ("ipc:///run/kv", 0, "ipc:///run/kv"),
        ("ipc:///run/kv", 2, "ipc:///run/kv.dp2"),
    ],
)
def test_ranks_get_distinct_addresses(endpoint, rank, expected):
    assert rank_endpoint(endpoint, rank) == expected


def test_readers_keep_to_the_host_they_were_given():
    def recovery_address(stream, advertised):
        return Target.parse(stream).recovery_address(advertised)

    assert recovery_address("tcp://engine:5557", "tcp://0.0.0.0:6557") == "tcp://engine:6557"
    assert recovery_address("tcp://engine:5557", "tcp://other:80") == "tcp://engine:80"
    assert recovery_address("ipc:///mount/kv", "ipc:///run/x") == "ipc:///mount/kv.recovery"
    assert connect_address("tcp://*:5557") == "tcp://127.0.0.1:5557"


@pytest.mark.parametrize("endpoint", ["5557", "http://x:1", "tcp://127.0.0.1:70000", "ipc://"])
def test_bad_addresses_are_named(endpoint):
    with pytest.raises(OSError, match="tcp://HOST:PORT") as caught:
        check_endpoint(endpoint)
    assert endpoint in str(caught.value)


def test_a_busy_port_is_refused_and_a_closed_one_is_free_at_once(publish, cache):
    publisher = publish(cache, "tcp://localhost:*")
    with pytest.raises(OSError, match=publisher.address) as caught:
        check_endpoint(publisher.address)
    assert caught.value.errno == errno.EADDRINUSE
    publisher.close()
    check_endpoint(publisher.address)
    assert publish(ToyCache(), publisher.address).address == publisher.address


def test_recovery_moves_when_its_port_is_taken(publish, cache):
    first = publish(ToyCache())
    first.close()
    port = int(first.address.rpartition(":")[2]) + 1000
    with socket.socket() as squatter:
        with suppress(OSError):  # Taken by someone else will do too.
            squatter.bind(("127.0.0.1", port))
            squatter.listen()
        with Subscriber(publish(cache, first.address).address) as subscriber:
            created = read_until(subscriber)[1]
    assert created.header.recovery != f"tcp://127.0.0.1:{port}"


def test_an_engine_on_every_interface_is_recovered_from(publish, cache):
    cache.put(1)
    port = publish(cache, "tcp://*:0").address.rpartition(":")[2]
    with Subscriber(f"tcp://127.0.0.1:{port}") as subscriber:
        assert cache.held[1] in [message.event for message in read_until(subscriber)]


def test_socket_files_are_private_never_stolen_and_removed(publish, cache, folder):
    publisher = publish(cache, f"ipc://{folder}/kv")
    assert [stat.S_IMODE(path.stat().st_mode) for path in folder.iterdir()] == [0o600] * 2
    with pytest.raises(OSError, match="already in use"):
        check_endpoint(publisher.address)
    with Subscriber(publisher.address) as subscriber:
        read_until(subscriber)
    publisher.close()
    assert not list(folder.iterdir())


@pytest.mark.parametrize("name", ["kv", "kv.recovery"])
def test_other_files_are_left_alone(folder, name):
    (folder / name).write_text("mine")
    with pytest.raises(OSError, match="not a socket"):
        check_endpoint(f"ipc://{folder}/kv")
    assert [path.read_text() for path in folder.iterdir()] == ["mine"]


def test_a_dead_engines_socket_is_taken_over(folder):
    with socket.socket(socket.AF_UNIX) as dead:
        dead.bind(str(folder / "kv"))
    check_endpoint(f"ipc://{folder}/kv")
    assert not list(folder.iterdir())


def test_a_missing_folder_is_named(folder):
    with pytest.raises(FileNotFoundError, match="absent"):
        check_endpoint(f"ipc://{folder}/absent/kv")


def test_abstract_sockets_work(publish, cache):
    cache.put(1)
    with Subscriber(publish(cache, f"ipc://@kvtier-test-{os.getpid()}").address) as subscriber:
        assert cache.held[1] in [message.event for message in read_until(subscriber)]
