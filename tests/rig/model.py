"""A stand-in model. It writes bytes that depend on the whole prefix, and checks all that it reads.

What a step does is worked out once, from the scheduler's output alone, and then done on each rank.
"""

import random
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from numpy.lib.stride_tricks import as_strided
from vllm.v1.kv_cache_layout import KVCacheLayout
from vllm.v1.worker.utils import allocate_kv_cache

from .extensible import committed_views
from .jobs import Job, number_for, scramble
from .shapes import CHUNK, DRAFTS, WINDOW, is_sharded, window_of

_JUNK = np.uint64(0xBAD0BAD0BAD0BAD0)


class WrongByte(AssertionError):
    pass


class Access(NamedTuple):
    """Places in one group's cache, each with the state of its token and that of the next."""

    request: str
    slots: np.ndarray
    states: np.ndarray
    ahead: np.ndarray


class Pass(NamedTuple):
    """For each group, what is read and what is written."""

    reads: list[list[Access]]
    writes: list[list[Access]]
    sampled: dict[str, list[int]]


@dataclass
class _Running:
    job: Job
    tables: list[list[int]]
    computed: int
    known: int
    replay_start: int  # A replayed window has nothing before it.
    state_at: dict[int, int] = field(default_factory=dict)  # Each recurrent group's block.


class Model:
    def __init__(self, setup, sizes, seed, blind):
        self.weights = 0
        self.adapters = {}
        self.mixed = False  # Weights changed under cached KV, so that nothing can be expected.
        self.setup, self.sizes = setup, sizes
        self._blind = blind
        self._running = {}
        self._random = random.Random(f"drafts {seed}")

    def flavour(self, job):
        return number_for(self.weights, self.mixed, self.adapters.get(job.adapter), job.era)

    def plan(self, output, jobs, checkpoints):
        for name in output.finished_req_ids:
            self._running.pop(name, None)
        for new in output.scheduled_new_reqs:
            job, tables = jobs[new.req_id], [list(table) for table in new.block_ids]
            known = len(new.prefill_token_ids)
            computed = new.num_computed_tokens
            self._running[new.req_id] = _Running(job, tables, computed, known, computed)
            replayed = WINDOW if computed and "replayed window" in self.setup.groups else 0
            job.cached = computed + replayed if job.cached is None else job.cached
        cached = output.scheduled_cached_reqs
        for name, added in zip(cached.req_ids, cached.new_block_ids, strict=True):
            for table, blocks in zip(self._running[name].tables, added or (), strict=False):
                table += blocks
        work = Pass([[] for _ in self.sizes], [[] for _ in self.sizes], {})
        for name, tokens in output.num_scheduled_tokens.items():
            drafts = len(output.scheduled_spec_decode_tokens.get(name, ()))
            self._advance(work, name, tokens, drafts, checkpoints)
        return work

    def _advance(self, work, name, tokens, drafts, checkpoints):
        run = self._running[name]
        start, sure = run.computed, run.computed + tokens - drafts
        end = run.computed = sure + (drafts and self._random.randint(0, drafts))
        work.sampled[name] = run.job.tokens[sure : end + 1] if sure >= run.known else []
        run.known += len(work.sampled[name])
        if self._blind:
            return
        # Rejected drafts, and the drafter's guesses beyond them, leave rubbish in the cache.
        dirty = start + tokens + DRAFTS * self.setup.eagle
        states = run.job.states[: dirty + 1] ^ self.flavour(run.job)
        ahead = states[1:]
        if dirty > end:
            ahead = ahead.copy()
            states[end:] = ahead[end:] = _JUNK
        for group, (kind, size) in enumerate(zip(self.setup.groups, self.sizes, strict=True)):
            table = np.array(run.tables[group])
            if "recurrent" in kind:
                span = start, sure, end, start + tokens
                checkpoint = checkpoints.get((name, group))
                read, written = _recurrent_places(run, group, size, span, checkpoint)
            else:
                slots = (table[:, None] * size + np.arange(size)).ravel()
                if "ring" in kind:
                    read, written = (slots[:0], slice(0)), (slots, np.arange(size) % dirty)
                else:
                    first, last = (
                        _first_read(kind, run, start, sure, bool(work.sampled[name])),
                        min(dirty, len(slots)),
                    )
                    read, written = (
                        (slots[at], at) for at in (slice(first, start), slice(start, last))
                    )
            for accesses, (slots, at) in ((work.reads, read), (work.writes, written)):
                if len(slots) and (accesses is work.writes or not self.mixed):
                    accesses[group].append(Access(name, slots, states[at], ahead[at]))


def _first_read(kind, run, start, sure, samples):
    if kind == "draft window":  # It attends only once the prompt has been computed.
        return max(sure - WINDOW + 1, 0) if samples else start
    if "window" in kind:
        return max(start - window_of(kind) + 1, run.replay_start if "replayed" in kind else 0)
    return start // CHUNK * CHUNK if kind == "chunked" else 0


def _recurrent_places(run, group, size, span, checkpoint):
    """What is read and what is written: blocks, each with the token whose state it has.

    The running state is in the block of the last scheduled token, which can be a rejected draft.
    When accepted tokens reach a block's end, that state is copied to its own block.
    """
    table, (start, sure, end, scheduled) = run.tables[group], span
    read = {run.state_at.get(group) or table[(start - 1) // size]: start - 1} if start else {}
    running = (scheduled - 1) // size
    written = dict.fromkeys(table[running + 1 :] if scheduled > sure else (), scheduled - 1)
    written[table[running]], run.state_at[group] = end - 1, table[running]
    if (boundary := end // size * size) >= sure:
        written[table[boundary // size - 1]] = boundary - 1
    if checkpoint:
        position, block = checkpoint
        written[block] = position - 1
    return ((np.array(list(each), int), list(each.values())) for each in (read, written))


class Memory:
    """One rank's cache tensors. The model finds its way in them by their strides alone."""

    def __init__(self, setup, caches, shard, reserved=None):
        """`reserved` is the larger cache of which an extensible one commits only a part."""
        kernel_blocks = setup.kernel_block and [setup.kernel_block] * len(setup.groups)
        layout = KVCacheLayout[setup.layout]
        self.words = np.empty((reserved or caches).kv_cache_tensors[0].size // 8, np.uint64)
        self.scrap()
        raw = self.words.view(np.int8)
        if reserved:
            self.tensors = committed_views(reserved, caches.num_blocks, layout, raw)
        else:
            self.tensors = allocate_kv_cache(
                caches, torch.device("cpu"), layout, kernel_blocks, lambda _: torch.from_numpy(raw)
            )
        self._recurrent = ["recurrent" in kind for kind in setup.groups]
        # Under decode context parallelism, the ranks take a block's tokens in turn.
        self._turns = [setup.dcp if is_sharded(setup, kind) else 1 for kind in setup.groups]
        self._shard = shard
        self._groups = {
            number: self._map(group.layer_names, shard)
            for number, group in enumerate(caches.kv_cache_groups)
            if group.layer_names
        }
        pages = [places.reshape(caches.num_blocks, -1) for places, _, _ in self._groups.values()]
        self._pages = np.concatenate(pages, axis=1)

    def scrap(self):
        self.words[:] = _JUNK

    def prepare(self, output, work):
        """What vLLM does to blocks before it tells the connector of the step."""
        if blocks := output.new_block_ids_to_zero:
            self.words[self._pages[blocks]] = 0
        for source, target in output.kv_cache_block_copies or ():
            self.words[self._pages[target]] = self.words[self._pages[source]]
        for group in self._groups:
            if self._recurrent[group]:
                self._check(group, work.reads[group])
                self._write(group, work.writes[group])

    def forward(self, work):
        for group in self._groups:
            # Writes go first, as a request can hit blocks that another fills in the same step.
            self._write(group, work.writes[group])
            if not self._recurrent[group]:
                self._check(group, work.reads[group])

    def block_words(self, group, states, ahead):
        """A block's words in no particular order, or None if this rank has no part of it."""
        if group not in self._groups:
            return None
        own = slice(self._shard % self._turns[group], None, self._turns[group])
        return self._expected(group, states[own], ahead[own]).ravel()

    def _expected(self, group, states, ahead):
        _, pattern, drafter = self._groups[group]
        words = states[:, None] ^ pattern
        if drafter:  # A drafter's KV for a position depends on the token after it.
            words[:, -drafter:] = ahead[:, None] ^ pattern[-drafter:]
        return words

    def _joined(self, group, accesses):
        _, *parts = zip(*accesses, strict=True)
        slots, states, ahead = map(np.concatenate, parts)
        if (turns := self._turns[group]) > 1:
            own = slots % turns == self._shard % turns
            slots, states, ahead = slots[own] // turns, states[own], ahead[own]
        return self._groups[group][0].take(slots, 0), self._expected(group, states, ahead)

    def _write(self, group, accesses):
        if accesses:
            places, words = self._joined(group, accesses)
            self.words[places] = words

    def _check(self, group, accesses):
        if not accesses:
            return
        places, words = self._joined(group, accesses)
        if (found := self.words.take(places)).tobytes() != words.tobytes():
            at = np.flatnonzero((found != words).any(1))[0]
            owners = [(access.request, int(slot)) for access in accesses for slot in access.slots]
            raise WrongByte(f"request and slot {owners[at]} of group {group}: {found[at][0]:#x}")

    def _map(self, names, shard):
        everywhere, places = np.arange(len(self.words)), []
        for name in names:
            raw = self.tensors[name].view(torch.uint8)
            blocks, heads, tokens, content = raw.shape
            strides = [raw.stride(axis) for axis in (0, 2, 1)]
            start = everywhere[(raw.data_ptr() - self.words.ctypes.data) // 8 :]
            view = as_strided(start, (blocks, tokens, heads, content // 8), (*strides, 8))
            places.append(view.reshape(blocks * tokens, -1))
        joined = np.concatenate(places, axis=1)
        pattern = scramble(np.arange(joined.shape[1], dtype=np.uint64) + number_for(names, shard))
        return joined, pattern, places[-1].shape[1] if names[-1] == "drafter" else 0
