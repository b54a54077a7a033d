"""Names and wildcards, each case in a network of its own with only loopback."""

import platform
import subprocess
import sys
from pathlib import Path

import pytest

HOSTS = "127.0.0.1 localhost four both\n::1 loop6 both\nfd00::6 six\n"
ISOLATED = ["unshare", "--net", "--mount", "--propagation", "private", "sh", "-ec"]
SETUP = """ip link set lo up; ip address add fd00::6/128 dev lo nodad
mount --bind "$0" /etc/hosts; exec "$@"
"""
START = """
from kvtier.events import Subscriber
from kvtier.events._publisher import Publisher
from tests.events.support import ToyCache, read_until, wait_for

def engine(endpoint):
    cache = ToyCache()
    cache.put(1)
    publisher = Publisher(endpoint, cache, engine_id="engine")
    wait_for(lambda: not cache.queue)
    return publisher, cache.held[1]

def reaches(bind, *hosts):
    publisher, held = engine(f"tcp://{bind}:5557")
    for address in publisher.address, *(f"tcp://{host}:5557" for host in hosts):
        with Subscriber(address, silent_after_s=60) as subscriber:
            assert held in [m.event for m in read_until(subscriber)], (bind, address)
            assert not subscriber.counts()["recovery"]
    publisher.close()
"""
# Makes socket(AF_INET6, ...) fail as it does under a kernel that has no IPv6.
NO_IPV6 = """
import ctypes, errno, socket, struct, sys
LOAD, IF_EQUAL, RETURN = 0x20, 0x15, 0x06
rules = [
    (LOAD, 0, 0, 0), (IF_EQUAL, 0, 3, int(sys.argv[1])),
    (LOAD, 0, 0, 16), (IF_EQUAL, 0, 1, socket.AF_INET6),
    (RETURN, 0, 0, 0x50000 | errno.EAFNOSUPPORT), (RETURN, 0, 0, 0x7FFF0000),
]
code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *rule) for rule in rules))
assert not ctypes.CDLL(None).prctl(22, 2, struct.pack("HP", len(rules), ctypes.addressof(code)))
assert ctypes.CDLL(None).socket(socket.AF_INET6, socket.SOCK_STREAM, 0) == -1
"""
SOCKET_CALL = {"x86_64": "41", "aarch64": "198"}


@pytest.fixture
def isolated(tmp_path):
    (hosts := tmp_path / "hosts").write_text(HOSTS)
    if subprocess.run(["env", *ISOLATED, SETUP, hosts, "true"]).returncode:
        pytest.skip("needs network and mount namespaces, and IPv6")

    def run(code, *arguments):
        command = [*ISOLATED, SETUP, hosts, sys.executable, "-c", code, *arguments]
        subprocess.run(command, cwd=Path(__file__).parents[2], check=True, timeout=120)

    return run


def test_names_of_either_version_and_wildcards_are_reached(isolated):
    cases = """
reaches("[::1]", "loop6", "both")
reaches("loop6", "[::1]")
reaches("six", "six", "[fd00::6]")
reaches("lo", "four")
reaches("127.0.0.1", "four", "both")
reaches("both", "both", "127.0.0.1")
reaches("*", "127.0.0.1", "[::1]", "four", "six", "both", "*")
reaches("[::]", "127.0.0.1", "six")
"""
    isolated(START + cases)


def test_a_name_follows_its_engine_from_one_version_to_the_other(isolated):
    cases = """
with Subscriber("tcp://both:5557", silent_after_s=60) as subscriber:
    for host in "[::1]", "127.0.0.1", "[::1]":
        subscriber.get_events(0.15)
        publisher, held = engine(f"tcp://{host}:5557")
        assert held in [m.event for m in read_until(subscriber)]
        publisher.close()
"""
    isolated(START + cases)


def test_wildcards_and_names_work_without_ipv6(isolated):
    cases = 'reaches("*", "127.0.0.1", "four", "both")\n'
    disabled = 'open("/proc/sys/net/ipv6/conf/all/disable_ipv6", "wb", 0).write(b"1")\n'
    isolated(disabled + START + cases)
    if call := SOCKET_CALL.get(platform.machine()):
        isolated(NO_IPV6 + START + cases, call)
