"""The rules that must hold after every step, and those that must hold at rest."""

import numpy as np

from kvtier.events._types import TIERS
from kvtier.tiering._disk.reclaim import GRACE_SECONDS
from kvtier.tiering._ledger.states import PRIORITY_MASK, PRIORITY_SHIFT
from kvtier.tiering._ledger.table import DISK, GPU, HOST, SHARED
from tests.invariants import check_ledger

from .listeners import CompatibleListener, NativeListener

_NAMES = [tuple(t for bit, t in enumerate(TIERS) if mask >> bit & 1) for mask in range(8)]
_NAMES += [_NAMES[mask | DISK] for mask in range(8)]  # With SHARED.
_RECLAIM_SECONDS = 10


class Audit:
    def __init__(self, rig, every):
        self.every = every
        self.damaged = False  # The files were tampered with, so the ledger may be wrong of them.
        self.must_be_alive = True
        self._largest_budget = 0
        self.is_alone = True  # No other engine has been in its folder.
        self.lag = 1  # Steps between looks at the native stream.
        self._rig = rig
        self._owners = {}  # For a hash: a job that has the block, and where it ends.
        self._unlearned = []

    def start(self):
        self._started = self._rig.world.now
        budget = self._rig.cache.disk_settings.disk_size or 0
        self._largest_budget = max(self._largest_budget, budget)
        rig = self._rig
        self._unlearned.clear()
        self._numbers = rig.scheduler.kv_cache_config.prefix_cacheable_group_ids
        if self.every:
            self._source = rig.cache.events.new_source()
            self.native = NativeListener(self._source)
            self.compatible = rig.scheduler.kv_event_publisher = CompatibleListener()

    def expect(self, job, request):
        if self.every:
            self._unlearned.append([job, request.block_hashes, 0])

    def after_step(self):
        rig, steps = self._rig, self._rig.counts["steps"]
        self._check_alive()
        if not self.every:
            return
        self._learn_hashes()
        if not steps % self.lag:
            self._hear()
        if not steps % self.every:
            self._check_ledger()
            if (tracker := rig.cache.told_to_vllm) and not tracker.feed.rows:
                self._check_compatible()

    def is_quiet(self):
        cache = self._rig.cache
        ledger, writer = cache.ledger, cache.writer
        if cache.loads.costs.sampling or cache.deferred.waiting or cache.client._invalidator.held:
            return False
        if ledger.vouching.needs_check or (writer and writer.backlog.unchecked):
            return False
        remote = cache.tiers.get("remote")
        if remote and (remote.source and remote.source._running):
            return False
        is_queued = remote and remote.request_sink and remote.request_sink.queued
        if is_queued and (remote.health.state != "aside" or remote._sender.writing):
            return False
        space = cache.disk and cache.disk.space
        if cache.is_erasing or (space and space.is_open and space.clearer.has_scrubs):
            return False
        if cache.offloader.arriving or (cache.disk and cache.disk.state == "opening"):
            return False
        if writer and writer.sink.state == "ready" and not writer.idle:
            return bool(cache.disk_settings.disk_write_limit) and not writer.writing
        waiting = writer and writer.backlog and writer.sink.state != "aside"
        return not (waiting or (writer and writer.writing) or ledger.host.pinned())

    def at_rest(self):
        rig = self._rig
        half, cache, pool = rig.half, rig.cache, rig.scheduler.kv_cache_manager.block_pool
        half._evict_erased()  # As before its next request.
        leaks = {
            "device blocks": pool.num_gpu_blocks - 1 - pool.get_num_free_blocks(),
            "host pins": cache.ledger.host.pinned(),
            "loans": [account.held for account in cache.loans.accounts if account.held],
            "disk pins": cache.ledger.disk.pinned(),
            "requests": half._entries or any(half._closing),
            "loads": cache.admission.loading or cache.admission.parked or cache.admission.offers,
            "reads": cache.disk and cache.writer and cache.writer.sink._is_loading(),
            "copies": cache.offloader._copies or cache.offloader._reading,
            "read-ahead": cache.loads.read_ahead._waiting or cache.read_ahead_blocks,
            "awaited rows": cache.ledger.blocks.where(cache.ledger.awaited.waiters),
            "waiters": cache.ledger.awaited._by_next_key or any(cache.ledger.awaited._due),
            "fills": half._pool._unconfirmed,
            "stores in workers": [w for w in rig.workers if w.cache._stores._running],
            "loads in workers": [w for w in rig.workers if w.loader and w.loader._active],
        }
        for tier in (cache.ledger.host, cache.ledger.disk):
            held = len(cache.ledger.blocks.where(tier.slot))
            leaks[f"slots of tier {tier.bit}"] = tier.slots.used - held
        assert not any(leaks.values()), f"leaked: { {k: v for k, v in leaks.items() if v} }"
        self._check_alive()
        self._check_budget()
        if self.every:
            self._hear()
            self._check_ledger()
            self._check_device(pool)

    def predict(self, job):
        self._hear()
        media = [job.image] if job.image else []
        found = self.native.index.match(job.prompt, adapter=job.adapter, salt=job.salt, media=media)
        return found["rig"]

    def on_disk(self, among=DISK | SHARED):
        self._hear()
        stored = set(self._names(self._announced(among)))
        assert stored <= self.native.held.keys() or not self._rig.cache.disk_settings.reads_disk
        return stored

    def stale_places(self):
        """Other engines' slots that do not hold what the ledger thinks, on some rank."""
        rig, key = self._rig, self._rig.cache.ledger.blocks.contents.key
        return [
            (shard, slot)
            for shard, mirror in rig.cache.disk.neighbours.mirrors.by_shard.items()
            for slot, row in enumerate(mirror.slots.rows.tolist())
            if row and not all(w.disk.views.store(shard).holds(slot, key(row)) for w in rig.workers)
        ]

    def _check_alive(self):
        rig = self._rig
        if not self.must_be_alive:
            return
        assert not rig.scheduler.connector._switch.tripped, "kvtier has turned itself off"
        assert not rig.totals["faults:internal"], "a background task has failed"

    def _learn_hashes(self):
        unit = self._rig.scheduler.hash_block_size
        for entry in self._unlearned:
            job, hashes, count = entry
            for number in range(count, len(hashes)):
                self._owners[int.from_bytes(hashes[number][-8:])] = job, (number + 1) * unit
            entry[2] = len(hashes)
        self._unlearned = [entry for entry in self._unlearned if not entry[0].done]

    def _hear(self):
        arrivals = [arrival for arrival in self.native.catch_up() if arrival[2] != "gpu"]
        # Until a check has answered, the tiers can tell of KV that they will not serve.
        is_in_doubt = self._rig.cache.manager.weights.is_in_doubt
        if arrivals and not self._rig.model.mixed and not is_in_doubt:
            ledger = self._rig.cache.ledger
            rows = ledger.blocks.where(ledger.states.tiers, HOST | DISK | SHARED)
            row_of = dict(zip(self._names(rows), rows, strict=True))
            for group, block_hash, tier in arrivals:
                if block_hash not in self._owners or (group, block_hash) not in self.native.held:
                    continue  # Another engine has computed it, or it is gone again.
                if (owner := self._owners[block_hash][0]).era != self._rig.purges[owner.salt]:
                    continue  # Another engine has computed it again since a purge.
                link = row_of.get((group, block_hash)) or self._on_device(group, block_hash)
                for row in (link, *ledger.blocks.leaves.get(link, ())):
                    # With leaves, the tier can be the slowest that any of them needs.
                    faster = link in ledger.blocks.leaves and tier not in self._tiers(row)
                    # Another engine's block can be gone again by now.
                    own = ledger.states.tiers[row] & DISK and not self.damaged
                    if not faster and (tier == "cpu" or own):
                        self._check_bytes(*next(self._names([row])), tier, row)

    def _on_device(self, group, block_hash):
        ledger = self._rig.cache.ledger
        rows = ledger.blocks.where(ledger.states.tiers, GPU)
        return dict(zip(self._names(rows), rows, strict=True))[group, block_hash]

    def _tiers(self, row, among=GPU | HOST | DISK | SHARED):
        return _NAMES[self._rig.cache.ledger.states.tiers[row] & among]

    def _whole_rows(self, among):
        blocks, tiers = self._rig.cache.ledger.blocks, self._rig.cache.ledger.states.tiers
        return [row for row in blocks.where(tiers, among) if row not in blocks.tails.lengths]

    def _announced(self, among):
        """Each link that events should tell of, with its tiers."""
        ledger, found = self._rig.cache.ledger, {}
        for row in self._whole_rows(among):
            each = [self._tiers(r, among) for r in (row, *ledger.blocks.leaves.get(row, ()))]
            if len(each) > ledger.shape.chains[ledger.blocks.contents.group(row)].leaves and all(
                each
            ):
                slowest = max((tiers[0] for tiers in each), key=TIERS.index)
                found[row] = tuple(t for t in TIERS if t == slowest or all(t in e for e in each))
        return found

    def _check_bytes(self, group, block_hash, tier, row):
        """What is announced must be there on every rank, now."""
        rig, (job, end) = self._rig, self._owners[block_hash]
        cache, group = rig.cache, self._numbers[group]
        size = 1 if "recurrent" in rig.setup.groups[group] else rig.model.sizes[group]
        states = job.states[end - size : end + 1] ^ rig.model.flavour(job)
        for worker in rig.workers:
            expected = worker.memory.block_words(group, states[:-1], states[1:])
            if expected is None:
                continue
            if tier == "cpu":
                [buffer] = cache.workers.buffers(cache.ledger.host, [row])
                found = worker.cache._parts.arena.buffers[buffer]
            else:
                found = rig.drive.record(worker.shard.store, cache.ledger.disk.slot[row])
            found = np.sort(found.view(np.uint64)[: len(expected)])
            expected.sort()
            assert found.tobytes() == expected.tobytes(), f"announced in {tier}, but not there"

    def _names(self, rows):
        contents = self._rig.cache.ledger.blocks.contents
        return zip(map(contents.group, rows), contents.short_hashes(rows), strict=True)

    def _check_ledger(self):
        half, cache = self._rig.half, self._rig.cache
        ledger, states = cache.ledger, cache.ledger.states
        entries = {*half._entries.values(), *(entry for step in half._closing for entry in step)}
        closing = [c.args[0] for c in cache.deferred.waiting if c.func.__name__ == "_close"]
        requests = [s.tracked for s in (*(e.state for e in entries), *closing) if s.tracked]
        holds = [rows[-1] for request in requests for rows in request.rows if rows]
        holds += [row for request in requests for row in request.leaves + request.tail_rows]
        for tracker in filter(None, (self._source.tracker, cache.told_to_vllm)):
            holds += ledger.blocks.where(tracker.known) + tracker.forgotten
        if cache.writer:
            holds += ledger.blocks.where(cache.writer.backlog._queued)
            holds += cache.writer.backlog.unchecked.rows
        if cache.disk and cache.disk.shard._restorer:
            holds += cache.disk.shard._restorer._ancestors
        for mirror in cache.disk.neighbours.mirrors.by_shard.values() if cache.disk else ():
            holds += mirror.slots.rows.tolist() + mirror.links.rows.tolist()
        holds += [row for lease in cache.leases.by_name.values() for row in lease.last_rows]
        holds += ledger.blocks.where(ledger.awaited.waiters)
        holds += [row for rows in cache.client._invalidator.held for row in rows]
        if peers := cache.tiers.get("peer"):
            holds += ledger.blocks.where(peers.membership._listing._digests)
        check_ledger(ledger, holds)
        if self._source.tracker.feed.rows or self._source.tracker.feed.cleared:
            return
        rows = self._announced(cache.manager.served_bits)
        states = [
            (rows[r], (states.eviction_key[r] & PRIORITY_MASK) >> PRIORITY_SHIFT) for r in rows
        ]
        truth = dict(zip(self._names(rows), states, strict=True))
        assert self.native.held == truth, "the native events do not add up to the ledger"

    def _check_compatible(self):
        cache, heard = self._rig.cache, self.compatible
        rows = self._announced(cache.manager.served_bits & ~GPU)
        truth = {
            (self._numbers[group], block_hash, "CPU" if tier == "cpu" else "STORAGE")
            for (group, block_hash), tiers in zip(self._names(rows), rows.values(), strict=True)
            for tier in tiers
        }
        assert heard.as_set == truth, "vLLM's stream does not add up to the ledger"
        assert +heard.as_counts == dict.fromkeys(truth, 1), "a counting consumer disagrees"

    def _check_device(self, pool):
        ledger, sizes = self._rig.cache.ledger, self._rig.model.sizes
        cached, private = set(), set()
        for block in filter(lambda block: block.block_hash, pool.blocks):
            others = pool.cached_block_hashes_by_block.get(block.block_id, ())
            for key in (block.block_hash, *others):
                name = self._numbers.index(key[-1]), int.from_bytes(key[-12:-4])
                is_tail = key in others or block.block_hash_num_tokens % sizes[key[-1]]
                if ledger.shape.match_unit or not is_tail:
                    cached.add(name)
                if is_tail and block.block_id in self._rig.half._pool.tails._private_blocks:
                    private.add(name)
        known = set(self._names(ledger.blocks.where(ledger.states.tiers, GPU)))
        assert known <= cached, "the ledger has blocks on the device that vLLM has not"
        cached -= private - known
        assert known == cached, "vLLM has blocks on the device that the ledger has not"

    def _check_budget(self):
        settings = self._rig.cache.disk_settings
        if settings.writes_disk and self.is_alone:
            files = (path for root in settings.disk_path for path in root.rglob("*"))
            # Other fingerprints' shards had room in an earlier, larger budget, and get their grace.
            is_early = self._rig.world.now < self._started + GRACE_SECONDS + _RECLAIM_SECONDS
            if is_early and settings.disk_size < self._largest_budget:
                ours = self._rig.half.manager.parts.engine.identity.store
                files = (path for path in files if ours in str(path) or "-shard" not in str(path))
            used = sum(path.stat().st_blocks * 512 for path in files)
            assert used <= settings.disk_size, f"{used} bytes on disk, of {settings.disk_size}"
