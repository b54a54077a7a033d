"""The socket on which `kvtier purge` and `kvtier drain` reach an engine, and how they find it.

Its name is abstract, so that it leaves nothing behind. Both ends ask the kernel who the other is.
"""

import contextlib
import os
import re
import secrets
import socket
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from .rpc import Address, Channel, Handlers, Listener, dial, peer_of

_TOKEN = b"kvtier control, version 1".ljust(32)  # No secret: it only tells what is spoken.
_LISTED = re.compile(rb" @(kvtier-control-(\d+)-[0-9a-f]+)$", re.MULTILINE)


class Described(NamedTuple):
    """An engine's answer to `describe`."""

    model: str
    roots: list[bytes]  # Its `disk_path`.
    pool: str | None
    remote_url: str | None = None


class Reached(NamedTuple):
    pid: int  # 0 if it is in another container.
    channel: Channel


def open_control(handlers: Handlers) -> Listener:
    address = Address(f"kvtier-control-{os.geteuid()}-{secrets.token_hex(8)}", None, _TOKEN)
    return Listener(lambda connection: Channel(connection, handlers), for_user=address)


def listed_engines() -> dict[str, int]:
    """The control sockets in this network namespace, and the user that each claims."""
    listed = _LISTED.findall(Path("/proc/net/unix").read_bytes())
    return {name.decode(): int(user) for name, user in listed}


@contextlib.contextmanager
def reach_engines() -> Iterator[list[Reached]]:
    """All of this user's. Raises `OSError` if one is there but takes no caller."""
    with contextlib.ExitStack() as channels:
        found = []
        for name in (name for name, user in listed_engines().items() if user == os.geteuid()):
            with contextlib.suppress(ConnectionError):  # It has just ended.
                connection: socket.socket = dial(Address(name, None, _TOKEN))
                pid, user = peer_of(connection)
                channels.callback((channel := Channel(connection, Handlers())).close)
                found += [Reached(pid, channel)] * (user == os.geteuid())
        yield found
