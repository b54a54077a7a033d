"""The syntax of a stream's address, and where a subscriber connects for a given one."""

import re
from typing import NamedTuple

import zmq

Socket = zmq.Socket[bytes]

MAX_PORT = 65535
RECOVERY_SUFFIX = ".recovery"
VALID_FORMS = f"write tcp://HOST:PORT, with a port up to {MAX_PORT}, or ipc://PATH"

_IPC = re.compile(r"ipc://[^\0*][^\0]*")
_TCP = re.compile(r"tcp://(?P<host>\*|[\w.-]+|\[[\w:.%]+\]):(?P<port>\*|[0-9]{1,5})")
_NUMERIC_HOST = re.compile(r"[0-9.*]*|\[.*")
_LOOPBACK_FOR_WILDCARD = {"*": "127.0.0.1", "0.0.0.0": "127.0.0.1", "[::]": "[::1]"}


class HostPort(NamedTuple):
    """The parts of an address. `host` is empty for ipc, and port 0 stands for any free port."""

    host: str
    port: int


def split_address(address: str) -> HostPort:
    """Split an address into its parts. Raises `ValueError` if it has neither valid form."""
    if _IPC.fullmatch(address):
        return HostPort("", 0)
    match = _TCP.fullmatch(address)
    if match:
        port = 0 if match["port"] == "*" else int(match["port"])
        # ZeroMQ would wrap a larger port around.
        if port <= MAX_PORT:
            return HostPort(match["host"], port)
    raise ValueError(f"{address!r} is not an events endpoint: {VALID_FORMS}")


def connect_address(address: str) -> str:
    """Where to reach a socket that is bound to `address`. A wildcard host means this machine."""
    host, port = split_address(address)
    if not host:
        return address
    if port == 0:
        raise ValueError(f"{address!r} has no port to connect to")
    return f"tcp://{_LOOPBACK_FOR_WILDCARD.get(host, host)}:{port}"


def has_host_name(address: str) -> bool:
    """Whether an address's host is a name, which may stand for IPv4, IPv6 or both."""
    return not _NUMERIC_HOST.fullmatch(split_address(address).host)


def has_ipv6_host(address: str) -> bool:
    """Whether an address's host is written as an IPv6 number."""
    return address.startswith("tcp://[")


class Target(NamedTuple):
    """Where a subscriber connects to one engine."""

    stream: str
    recovery: str | None  # It is None if the subscriber must learn the port from the stream.

    @classmethod
    def parse(cls, endpoint: str) -> "Target":
        """Read `ADDRESS`, `ADDRESS?recovery=PORT` or `ADDRESS?recovery=ADDRESS`."""
        address, separator, recovery = endpoint.partition("?recovery=")
        stream = connect_address(address)
        host = split_address(stream).host
        if not separator:
            return cls(stream, None if host else stream + RECOVERY_SUFFIX)
        if host and recovery.isdigit():
            recovery = f"tcp://{host}:{recovery}"
        try:
            return cls(stream, connect_address(recovery))
        except ValueError:
            raise ValueError(
                f"{endpoint!r} has a bad recovery address: give a port from 1 to {MAX_PORT}"
                " on the stream's host, tcp://HOST:PORT or ipc://PATH"
            ) from None

    def recovery_address(self, advertised: str) -> str:
        """Where to send recovery requests, given the address that the engine advertises."""
        if self.recovery:
            return self.recovery
        # The advertised host is ignored, so that a stream cannot send its readers elsewhere.
        port = split_address(advertised).port
        if port == 0:
            raise ValueError("the recovery address has no port")
        return f"tcp://{split_address(self.stream).host}:{port}"
