"""Holds a request's hit to what the events predicted, unless it sees a cause of the change."""

import contextlib
import math
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from unittest import mock

from kvtier.events._groups import longest_hit
from kvtier.tiering._ledger.table import DISK, GPU, HOST, SHARED
from kvtier.tiering._remote.bucket import Bucket
from kvtier.tiering._scheduler.engine_client import EngineClient
from kvtier.tiering._scheduler.loads import Loading
from kvtier.tiering._scheduler.lookup import new_query

from . import drive

_SLOT_BYTES = 4096
_ON_DISK = DISK | SHARED
_ANYWHERE = GPU | HOST | _ON_DISK


def spy_on(owner, name, spy):
    """In a `with` block, `spy` is called with the class's method and then its arguments."""
    method = getattr(owner, name)
    return mock.patch.object(owner, name, lambda *args, **named: spy(method, *args, **named))


class Damage:
    """Damages shards and objects, and remembers where, so that it explains no other failure."""

    def __init__(self):
        self._slots = set()
        self._objects = set()

    def to_shard(self, rig, folder, harm, chance):
        sizes = {"data": _SLOT_BYTES, "index": drive.ENTRY_BYTES}
        before = {name: (folder / name).read_bytes() for name in sizes}
        rig.audit.damaged = True
        harm(folder, _SLOT_BYTES, chance)
        volume = int(folder.parent.name.removeprefix("drive"))
        for name, size in sizes.items():
            after = (folder / name).read_bytes() if folder.exists() else b""
            for place, start in enumerate(range(0, len(before[name]), size)):
                if before[name][start : start + size] != after[start : start + size]:
                    self._slots.add(place * rig.setup.drives + volume + 1)

    def to_object(self, path, harm, objects, chance):
        harm(path, objects, chance)
        self._objects.add(path.name)

    def has_hit_place(self, place):
        """A place in another engine's shard has that shard's number above its slot's 32 bits."""
        return place % (1 << 32) in self._slots

    def has_hit_object(self, path):
        return Path(path).name in self._objects


class _Holdings:
    """What the ledger held of a prompt at one moment."""

    def __init__(self, rig, prompt, on_device, limit):
        ledger = rig.cache.ledger
        self.on_device = on_device  # The tokens that vLLM found by itself.
        self.evictions = {
            GPU: rig.totals["evicted_blocks:gpu"],
            HOST: ledger.host.evictions,
            _ON_DISK: ledger.disk.evictions + ledger.idle.evictions,
        }
        self.tiers_by_key = {}
        self._query = new_query(ledger, prompt, 0, limit)
        self._can_load = rig.setup.host_blocks > 0
        self._borrowed = list(self._borrowed_leaves(ledger))
        self._copied_on_device = list(self._in_other_links_leaves(ledger))
        self._tiers = []  # For each group, a mask for each block.
        for rows in self._query.rows:
            masks = ledger.where.coverage(rows, rig.cache.manager.served_bits)
            self._tiers.append(masks)
            for row, mask in zip(rows, masks, strict=True):
                if row:
                    self.tiers_by_key[ledger.blocks.contents.key(row)] = mask

    def reach(self, tiers=_ANYWHERE, gained=()):
        """The longest hit from these tiers, and the blocks in `gained`, by group and number."""
        if not self._can_load:
            return self.on_device
        held = self._held(tiers)
        for group, number in gained:
            held[group] = held[group].ljust(number + 1, b"\0")
            held[group][number] = 1
        start = self._query.shape.whole_blocks(self.on_device)
        return max(self._query.reach(held, start), self.on_device)

    def reach_on_device(self):
        held = self._held(GPU)
        for group, number in self._copied_on_device:
            held[group] = held[group].ljust(number + 1, b"\0")
            held[group][number] = 1
        return self._query.reach(held, 0)

    def reach_of_events(self):
        """The longest hit without tails and borrowed leaves, which events do not show."""
        shape = self._query.shape
        length = self._query.prompt.prompt_tokens
        end = 0
        for tiers in (GPU, _ANYWHERE) if self._can_load else (GPU,):
            held = self._held(tiers)[: len(shape.groups)]
            for group, number in self._borrowed:
                held[group][number] = 0
            end = longest_hit(shape.groups, held, length - 1, shape.alignment, end, length)
        return end

    def keys_in(self, tiers):
        return {key for key, mask in self.tiers_by_key.items() if mask & tiers}

    def _held(self, tiers):
        return [bytearray(mask & tiers for mask in masks) for masks in self._tiers]

    def _in_other_links_leaves(self, ledger):
        """The group and number of each block that any link's leaf has on the device.

        vLLM finds such a block by its hash, while the ledger can have it under that link's key.
        """
        for group, chain in enumerate(self._query.shape.chains):
            if chain.stride == 1:
                continue
            for number, key in enumerate(self._query.prompt.keys(group)):
                rows = [ledger.blocks.find_leaf(link, key) for link in ledger.blocks.leaves]
                if ledger.where.those_in(rows, GPU):
                    yield group, number

    def _borrowed_leaves(self, ledger):
        """The group and number of each block that is not a leaf of this prompt's own link."""
        for group, chain in enumerate(self._query.shape.chains):
            rows = self._query.rows[group]
            for link in range(chain.stride - 1, len(rows), chain.stride):
                for number in range(link - chain.leaves, link):
                    if ledger.blocks.parent[rows[number]] != rows[link]:
                        yield group, number


@dataclass(eq=False)
class _Lookup:
    """One lookup of a request, and what came of it."""

    holdings: _Holdings
    at: float
    is_hopeless: bool  # vLLM has been offered a load many times, and has found no room for it.
    end: int | None = None  # Of the hit that it offered. None if vLLM was to ask again.
    refused: set = field(default_factory=set)  # The sources that it found too slow.
    load: Loading | None = None
    load_seconds: float = 0.0
    failures: list = field(default_factory=list)  # Of the load.

    def blocks_from(self, name):
        """The group and number of each block that the load was to read from this source."""
        segments = self.load.hit.segments if self.load else {}
        for source, segment in segments.items():
            if source.name == name:
                return list(segment.blocks.pairs())
        return []


class _Witness:
    """Records what happens to the only request of an engine. It changes nothing."""

    def __init__(self, rig):
        self.lookups = []
        self.taken = []  # The lookups whose answer vLLM took.
        self.failed_reads = []  # Segments with their failures, from loads and from reading ahead.
        self.sent_to_host = set()  # The keys for which host memory was asked for a slot.
        self.objects_read = set()
        self._rig = rig

    @contextlib.contextmanager
    def watching(self):
        cache = self._rig.cache
        spies = [
            spy_on(EngineClient, "lookup", self._see_lookup),
            spy_on(EngineClient, "admit", self._see_admission),
            spy_on(EngineClient, "complete_loads", self._see_results),
            spy_on(type(cache.loads.costs), "too_slow", self._see_refusal),
            spy_on(type(cache.ledger.host), "reserve", self._see_reservation),
            spy_on(Bucket, "read", self._see_object),
        ]
        for source in cache.loads.sources:
            if not source.in_arena:
                spies.append(spy_on(type(source), "load_failed", self._see_failure))
        with contextlib.ExitStack() as stack:
            for spy in spies:
                stack.enter_context(spy)
            yield

    def _see_lookup(self, real, client, request, on_device, limit):
        rig = self._rig
        holdings = _Holdings(rig, request.prompt, on_device, limit)
        lookup = _Lookup(holdings, rig.world.now, request.name in rig.cache.admission.hopeless)
        self.lookups.append(lookup)
        tokens = real(client, request, on_device, limit)
        if tokens:
            lookup.end = rig.cache.ledger.shape.whole_blocks(on_device) + tokens
        elif tokens == 0:
            lookup.end = on_device
        return tokens

    def _see_admission(self, real, client, request, tokens, tables):
        sources = real(client, request, tokens, tables)
        lookup = self.lookups[-1]
        if lookup not in self.taken:  # After a load, vLLM admits the request again with no lookup.
            self.taken.append(lookup)
            lookup.load = self._rig.cache.admission.loading.get(request.name)
        return sources

    def _see_results(self, real, client, results, over):
        results = list(results)
        for result in results:
            lookup = self.taken[-1]
            lookup.failures += result.failures
            lookup.load_seconds = self._rig.world.now - lookup.at
        return real(client, results, over)

    def _see_refusal(self, real, costs, hit, loading):
        source = real(costs, hit, loading)
        if source:
            self.lookups[-1].refused.add(source.name)
        return source

    def _see_reservation(self, real, tier, rows, *args, **named):
        ledger = self._rig.cache.ledger
        if tier is ledger.host:
            self.sent_to_host.update(map(ledger.blocks.contents.key, rows))
        return real(tier, rows, *args, **named)

    def _see_object(self, real, store, path, *args):
        self.objects_read.add(path)
        return real(store, path, *args)

    def _see_failure(self, real, source, segment, failure):
        self.failed_reads.append((segment, failure))
        return real(source, segment, failure)


class Oracle:
    """Serves one request in a quiet engine, where events must tell exactly what it will find.

    It follows the hit from the prediction, through each lookup and load, to the request's first
    step. Wherever the hit changes, a cause must have been seen, and must explain all of the change.
    """

    def __init__(self, rig, damage=None):
        self._rig = rig
        self._damage = damage or Damage()
        self._seen = _Witness(rig)

    def check(self, job):
        """Gives the events' prediction."""
        rig = self._rig
        predicted = rig.audit.predict(job)
        before = rig.totals.copy()
        with self._seen.watching():
            rig.submit(job)
            while job.cached is None:
                rig.step()
        self._check_prediction(predicted)
        self._check_failed_reads()
        self._check_losses()
        failed_loads = 0
        for lookup in self._seen.taken:
            self._check_offer(lookup, failed_loads)
            if lookup.failures:
                self._check_failed_load(lookup)
                failed_loads += 1
        last = self._seen.taken[-1]
        expected = last.load.end if last.failures else last.end
        assert job.cached == expected, f"{job.cached} tokens were cached, and not {expected}"
        self._check_misses(rig.totals - before)
        rig.drain()
        return predicted

    def _allow_for(self, cause):
        self._rig.counts[f"allowances for {cause}"] += 1

    def _check_prediction(self, predicted):
        """Events show neither tails nor borrowed leaves, so only those can lengthen a hit."""
        holdings = self._seen.lookups[0].holdings
        shown = holdings.reach_of_events()
        assert shown == predicted.tokens, f"the ledger has {shown} tokens, but not {predicted}"
        found = holdings.on_device
        assert found >= predicted.gpu, f"vLLM found {found} tokens, but not {predicted}"
        if found > holdings.reach_on_device():
            # The ledger is not told of the tail of a request that asked not to be stored.
            tails = self._rig.half._pool.tails
            is_private = any(found in tails.ends[block] for block in tails._private_blocks)
            assert is_private, f"vLLM found {found} tokens, of which the ledger has fewer"
        if holdings.reach() != shown:
            self._allow_for("tails and borrowed leaves")

    def _check_failed_reads(self):
        """No fault is switched on, so only a record that was damaged or removed can fail."""
        for segment, failure in self._seen.failed_reads:
            if failure.source == "disk":
                places = dict(zip(segment.keys, segment.places, strict=True))
                are_hit = [self._damage.has_hit_place(places[key]) for key in failure.keys]
                has_cause = are_hit and all(are_hit)
            elif failure.kind == "missing":
                # A search asks for only some of a chain's objects, and a collection can take any.
                has_cause = True
            else:
                has_cause = any(map(self._damage.has_hit_object, self._seen.objects_read))
            assert has_cause, f"a read failed on records that were not damaged: {failure}"
            self._allow_for(f"{failure.kind} {failure.source} records")

    def _check_losses(self):
        """While the request waits, a tier can lose only what it evicts or finds damaged."""
        first = self._seen.lookups[0].holdings
        last = self._seen.lookups[-1].holdings
        for tier in (GPU, HOST, _ON_DISK):
            lost = first.keys_in(tier) - last.keys_in(tier)
            for _, failure in self._seen.failed_reads:
                if tier == _ON_DISK and failure.source == "disk":
                    lost -= set(failure.keys)
            evicted = last.evictions[tier] - first.evictions[tier]
            assert len(lost) <= evicted, f"a tier lost {len(lost)} blocks, and evicted {evicted}"
            if lost:
                self._allow_for("evictions")

    def _check_offer(self, lookup, failed_loads):
        """A lookup offers all that the ledger holds, less only the tiers that it cannot use."""
        holdings = lookup.holdings
        if failed_loads == 2 or (failed_loads and lookup.is_hopeless):
            # The request has had its second try, or vLLM has no room left for one.
            assert lookup.end == holdings.on_device, "a request loads after it has given up"
            self._allow_for("giving up")
            return
        tiers = _ANYWHERE
        if lookup.refused:
            assert self._rig.setup.patience < math.inf, "a load was refused with no limit on time"
            self._allow_for("refusals")
        if "disk" in lookup.refused:
            # A refusal costs what only the disk has: no more, and no less.
            tiers &= ~_ON_DISK
        least = holdings.reach(tiers)
        # Events do not tell of the bucket, so the blocks that are read from it come on top.
        most = holdings.reach(tiers, lookup.blocks_from("remote"))
        if most > least:
            self._allow_for("the bucket")
        if lookup.end < least and self._host_had_no_room(holdings):
            # Device blocks past vLLM's own hit can be loaded only through host memory.
            least = holdings.reach(tiers & ~GPU)
            self._allow_for("a full host tier")
        expected = f"{least}" if least == most else f"{least} to {most}"
        assert least <= lookup.end <= most, f"a lookup offered {lookup.end} tokens, not {expected}"

    def _host_had_no_room(self, holdings):
        """Whether host memory has refused one of the prompt's device blocks, or evicted it."""
        stranded = holdings.keys_in(GPU) - holdings.keys_in(HOST)
        return not stranded.isdisjoint(self._seen.sent_to_host)

    def _check_failed_load(self, lookup):
        """A load that fails costs its source's blocks, and only those if vLLM can keep a prefix."""
        kinds = {failure.kind for failure in lookup.failures}
        sources = {failure.source for failure in lookup.failures}
        assert sources <= {"disk", "remote"}, f"a load failed with no cause: {lookup.failures}"
        if "slow" in kinds:
            is_late = lookup.load_seconds > self._rig.setup.patience
            assert is_late, f"a load was given up after only {lookup.load_seconds} s"
            self._allow_for("loads that were given up")
        engine = self._rig.cache.engine
        if engine.keeps_prefix and "damaged" not in kinds:
            first = min(number for name in sources for _, number in lookup.blocks_from(name))
            least = first * engine.shape.groups[0].block_size
            kept = lookup.load.end
            assert kept >= least, f"a failed load kept {kept} tokens, though {least} had arrived"

    def _check_misses(self, change):
        """The counters tell of each refusal and each failed load, and of nothing else."""
        misses = Counter()
        if self._seen.taken[0].refused:  # A request's later lookups are not counted.
            misses["too_slow"] += 1
        for lookup in self._seen.taken:
            kinds = {failure.kind for failure in lookup.failures}
            if kinds:
                misses["too_slow" if kinds == {"slow"} else "load_failed"] += 1
        for reason in ("too_slow", "load_failed"):
            counted = change[f"misses:{reason}"]
            assert counted == misses[reason], f"{counted} {reason} misses, not {misses[reason]}"
