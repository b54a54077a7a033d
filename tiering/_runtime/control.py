"""The socket on which commands such as `kvtier purge` reach an engine, and how they find it.

It is a Unix socket with an abstract name, which is in no filesystem and so leaves nothing behind.
Both ends ask the kernel who the other is.
"""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from .rpc import Address, Channel, Handlers, Listener, dial, peer_of

# The token is no secret. It names the version of these calls, so that a caller from an incompatible
# release of kvtier is refused.
_TOKEN = b"kvtier control, version 3".ljust(32)
_LISTED = re.compile(rb" @(kvtier-control-\d+-[0-9a-f]+)$", re.MULTILINE)


class TenantUse(NamedTuple):
    """An engine's figures for one tenant. The dictionaries are by tier."""

    tenant: int
    requests: int
    prompt_tokens: int
    hit_tokens: dict[str, int]
    held_bytes: dict[str, int]
    evicted_blocks: dict[str, int]


class Described(NamedTuple):
    """An engine's answer to `describe`."""

    name: str
    # The places that the engine only reads, so that the purging command must erase them for it.
    addresses: list[bytes]
    has_sinks: bool  # Whether any of its tiers is written to.


class Seen(NamedTuple):
    """An engine whose socket is in this network namespace."""

    member: str  # Its `Runtime.name`.
    pid: int  # 0 if it is in another container, or is not known.
    channel: Channel | None
    problem: str | None = None  # Why there is no channel.


def open_control(member: str, handlers: Handlers) -> Listener:
    address = Address(f"kvtier-control-{os.geteuid()}-{member}", None, _TOKEN)
    return Listener(lambda connection: Channel(connection, handlers), for_user=address)


def listed_engines() -> set[str]:
    """The names of the control sockets in this network namespace."""
    return {name.decode() for name in _LISTED.findall(Path("/proc/net/unix").read_bytes())}


def is_listening(member: str) -> bool:
    """Whether this network namespace has the control socket of the engine with this name."""
    return f"-{member}\n".encode() in Path("/proc/thread-self/net/unix").read_bytes()


@contextlib.contextmanager
def reach_engines() -> Iterator[list[Seen]]:
    """Find every engine in this network namespace, and connect to those of this user."""
    with contextlib.ExitStack() as channels:
        found = []
        for name in sorted(listed_engines()):
            if engine := _reach(name):
                found.append(engine)
                if engine.channel:
                    channels.callback(engine.channel.close)
        yield found


def _reach(name: str) -> Seen | None:
    """Connect to the control socket with this name. None if its engine has just ended."""
    _, _, member = name.rpartition("-")
    try:
        connection = dial(Address(name, None, b""))
    except ConnectionRefusedError:
        return None
    except OSError as error:
        return Seen(member, 0, None, f"it takes no caller: {error}")
    pid, user = peer_of(connection)
    # Anybody can choose such a name, so only the kernel's word on the user counts.
    if user != os.geteuid():
        connection.close()
        return Seen(member, pid, None, f"it runs as the user {user}: run this as that user")
    with contextlib.suppress(OSError):  # The first call then fails, and says that it has stopped.
        connection.sendall(_TOKEN)
    return Seen(member, pid, Channel(connection, Handlers()))
