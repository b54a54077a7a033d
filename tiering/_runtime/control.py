"""The socket on which `kvtier purge` and `kvtier drain` reach an engine, and how they find it.

Its name is abstract, so that it leaves nothing behind. Both ends ask the kernel who the other is.
"""

import contextlib
import os
import re
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from .rpc import Address, Channel, Handlers, Listener, dial, peer_of

# The token is no secret. It names the version of these calls, so that a caller from an incompatible
# release of kvtier is refused.
_TOKEN = b"kvtier control, version 2".ljust(32)
_LISTED = re.compile(rb" @(kvtier-control-(\d+)-[0-9a-f]+)$", re.MULTILINE)


class Described(NamedTuple):
    """An engine's answer to `describe`."""

    model: str
    addresses: list[bytes]  # Where a purge must also look, with no engine, for what others left.
    has_sinks: bool  # Whether any of its tiers is written to.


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
    """Connect to all of this user's engines. Raises `OSError` if one takes no caller."""
    own_user = os.geteuid()
    with contextlib.ExitStack() as channels:
        found = []
        for name, claimed_user in listed_engines().items():
            if claimed_user != own_user:
                continue
            try:
                connection = dial(Address(name, None, _TOKEN))
            except ConnectionError:  # The engine has just ended.
                continue
            pid, user = peer_of(connection)
            # Anybody can choose such a name, so only the kernel's word on the user counts.
            if user != own_user:
                connection.close()
                continue
            channel = Channel(connection, Handlers())
            channels.callback(channel.close)
            found.append(Reached(pid, channel))
        yield found
