"""Purging a tenant from simulated engines, and looking for what is left of it."""

import math

import msgspec
import numpy as np

from kvtier.tiering._board.notes import Purge
from kvtier.tiering._ledger.origins import tenant_of
from kvtier.tiering._ledger.table import GPU
from kvtier.tiering._runtime.receipts import Receipt, problems_in

# The tokens that are looked for together. Every block starts at a multiple of this many.
_RUN = 8


def command(rig, name, *args):
    """As `kvtier purge` and `kvtier drain` call an engine. Gives the reply's future."""
    return rig.runtimes[-1].commands.call(name, *args)


def receipts_in(reply):
    return msgspec.convert(reply.result(), list[Receipt])


def problem_in(reply):
    return problems_in(receipts_in(reply))


def problems_left(reply):
    """Only a place that the engine cannot write may be left to the command."""
    return [r.problem for r in receipts_in(reply) if r.problem and "read-only" not in r.problem]


def assert_erased(reply):
    assert not problems_left(reply), problems_left(reply)


def purge_of(world, salt):
    """Its id is not random, so that a seed replays exactly."""
    return Purge(next(world.names), tenant_of(salt), math.ceil(world.now))


def start_purge(rig, salt, seconds=60.0):
    return command(rig, "purge", purge_of(rig.world, salt), seconds)


def purge(rig, salt):
    reply = start_purge(rig, salt)
    while rig.busy and not reply.done():
        rig.step()
    assert rig.world.wait(reply.done, 100)
    assert_erased(reply)
    return receipts_in(reply)


def traces(rig, jobs, beside=()):
    """The places outside the device that still have these jobs' KV, salt or tokens.

    `beside` has the other rigs that have used the folder. Their engines are searched too.
    """
    rigs = [rig, *beside]
    words = kv_words(rig, jobs)
    salts = {job.salt.encode() for job in jobs}
    runs = _telling_runs(rigs, jobs)
    found = []
    for name, content in _places(rigs):
        if _has_words(content, words):
            found.append(f"{name} has KV")
        if any(salt in content for salt in salts):
            found.append(f"{name} has the salt")
        if not runs.isdisjoint(_runs_in(content)):
            found.append(f"{name} has tokens")
    return found


def assert_no_traces(rig, jobs, beside=()):
    found = traces(rig, jobs, beside)
    assert not found, f"traces are left: {found}"


def _places(rigs):
    """Each place's name and bytes."""
    folder = rigs[0].folder
    for path in (*folder.glob("drive*/**/*"), *folder.glob("bucket/**/*")):
        if path.is_file():
            yield path, path.read_bytes()
    for parcel in rigs[0].cluster.object_store:
        yield "Ray's object store", parcel.tobytes()
    for rig in rigs:
        if not rig.scheduler:
            continue
        for worker in rig.workers:
            if worker.cache._parts:
                yield f"the arena of {worker.place}", worker.cache._parts.arena.buffers.tobytes()
        blocks = rig.cache.ledger.blocks
        yield "the ledger's list of extras", b"".join(blocks.contents.extras.values())
        # These are all the rows that were ever used, whether or not they are free now.
        yield "the ledger's table", blocks.contents.token_rows()[: blocks.top + 1].tobytes()


def kv_words(rig, jobs, tokens=None):
    """The 8-byte words of these jobs' KV, or of so many of their first tokens."""
    words = []
    for worker in rig.workers:
        for job in jobs:
            states = (job.states ^ rig.model.flavour(job))[: tokens and tokens + 1]
            for group in range(len(rig.setup.groups)):
                found = worker.memory.block_words(group, states[:-1], states[1:])
                if found is not None:
                    words.append(found)
    return np.unique(np.concatenate(words))


def _has_words(content, words):
    found = np.frombuffer(content, np.uint64, len(content) // 8)
    return (words[np.searchsorted(words, found) % len(words)] == found).any()


def _telling_runs(rigs, jobs):
    """The runs of these jobs' tokens that have no other reason to be anywhere."""
    runs = set()
    for job in jobs:
        for start in range(0, len(job.tokens) - _RUN + 1, _RUN):
            runs.add(_packed(job.tokens[start : start + _RUN]))
    salts = {job.salt for job in jobs}
    for rig in rigs:
        # Another tenant may have sent the same tokens.
        for other in {job for job, _ in rig.audit._owners.values()}:
            if other.salt not in salts:
                runs -= _runs_in(_packed(other.tokens))
        # Events need the tokens of what is on the device. If the tenant's own chain is still
        # there, its salt gives it away.
        if rig.scheduler:
            ledger = rig.cache.ledger
            on_device = ledger.blocks.contents.token_rows()[ledger.where.all_in(GPU)]
            runs -= _runs_in(on_device.tobytes())
    return runs


def _packed(tokens):
    return np.array(tokens, "<u4").tobytes()


def _runs_in(content):
    """Whatever could be a run of tokens in these bytes, at any offset."""
    is_zero = np.frombuffer(content, np.uint8) == 0
    # A token has two high bytes of zero, and KV seldom has. Blanked space is passed over.
    is_small = is_zero[2:-1] & is_zero[3:]
    is_blank = is_zero[:-3] & is_zero[1:-2]
    starts = np.flatnonzero(is_small & ~is_blank)
    return {content[start : start + 4 * _RUN] for start in starts.tolist()}
