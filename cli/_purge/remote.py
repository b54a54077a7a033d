"""Erases a tenant from a remote tier."""

from collections.abc import Iterator

from .._store.remote import Remote
from .shards import Outcome


def purge_remote(remote: Remote, tenant: int) -> Iterator[Outcome]:
    try:
        count, locked = remote.purge(tenant)
    except OSError as error:
        yield Outcome(remote.url, problem=str(error))
        return
    yield Outcome(remote.url, count)
    for folder in locked:
        yield Outcome(f"{remote.url} ({folder})", problem="it has another key: give its --key-file")
