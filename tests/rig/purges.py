"""Purging a tenant from simulated engines, and looking for what is left of it."""

import msgspec
import numpy as np

from kvtier.tiering._ledger.origins import tenant_of
from kvtier.tiering._runtime.receipts import Receipt, problems_in


def command(rig, name, *args):
    """As `kvtier purge` and `kvtier drain` call an engine. Gives the reply's future."""
    return rig.runtimes[-1].commands.call(name, *args)


def receipts_in(reply):
    return msgspec.convert(reply.result(), list[Receipt])


def problem_in(reply):
    return problems_in(receipts_in(reply))


def assert_erased(reply):
    """Only a tier that this engine cannot write may be left to the command."""
    left = [receipt for receipt in receipts_in(reply) if not receipt.left_at]
    assert problems_in(left) is None, problems_in(left)


def start_purge(rig, salt, seconds=60.0):
    return command(rig, "purge", tenant_of(salt), seconds)


def purge(rig, salt):
    reply = start_purge(rig, salt)
    while rig.busy and not reply.done():
        rig.step()
    assert rig.world.wait(reply.done, 100)
    assert_erased(reply)
    return receipts_in(reply)


def traces(rig, jobs):
    """Where any of these jobs' KV, or their salt, still lies outside the device."""
    words = []
    for worker in rig.workers:
        for job in jobs:
            states = job.states ^ rig.model.flavour(job)
            for group in range(len(rig.setup.groups)):
                if (found := worker.memory.block_words(group, states[:-1], states[1:])) is not None:
                    words.append(found)
    words, salts = np.unique(np.concatenate(words)), {job.salt.encode() for job in jobs}
    places = {path: path.read_bytes() for path in rig.folder.glob("drive*/*/*")}
    places |= {path: path.read_bytes() for path in rig.bucket.objects(rig.folder)}
    for worker in (worker for worker in rig.workers if worker.cache._parts):
        places[f"the arena of {worker.place}"] = worker.cache._parts.arena.buffers.tobytes()
    places["the ledger"] = b"".join(rig.cache.ledger.blocks.contents.extras.values())

    def has_words(content):
        found = np.frombuffer(content, np.uint64, len(content) // 8)
        return (words[np.searchsorted(words, found) % len(words)] == found).any()

    return [
        str(name)
        for name, content in places.items()
        if has_words(content) or any(salt in content for salt in salts)
    ]
