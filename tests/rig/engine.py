"""vLLM's engine loop around its real scheduler, and what an operator can do to it."""

import contextlib
import itertools
from collections import Counter, deque
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

from vllm.config import KVTransferConfig
from vllm.distributed.kv_transfer.kv_connector.utils import KVOutputAggregator
from vllm.utils.hashing import sha256
from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.interface import PauseState
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine.core import EngineCore
from vllm.v1.outputs import DraftTokenIds
from vllm.v1.request import RequestStatus
from vllm.v1.structured_output import StructuredOutputManager
from vllm.v1.worker.gpu import kv_connector as runner_hooks
from xxhash import xxh3_64

from kvtier.kv_connector import _generated
from kvtier.tiering._config import budget as _budget
from kvtier.tiering._runtime.machine import this_machine
from kvtier.tiering._scheduler import costs, deferred, read_ahead
from kvtier.tiering._worker import lanes
from tests.inside import Inside

from . import releases, shapes
from .audit import Audit
from .bucket import Bucket
from .cluster import Cluster
from .drive import Drive
from .model import Model
from .worker import RigConnector, Worker
from .world import PACES, SimulatedRuntime, World

# A load is given up after 5 s without a read, and a request tries twice.
STUCK_SECONDS = 20.0


class Stuck(AssertionError):
    pass


class Rig:
    """One engine, through any number of restarts. Use it in a `with` block.

    `audit_every` is the number of steps between checks of the whole ledger. With 0, neither the
    ledger nor the events are looked at. The model checks its bytes unless it is `blind`. It shares
    time, the drive and Ray with a rig that it is `beside`, and with Ray neither can then restart.
    """

    def __init__(self, setup, folder, seed=0, audit_every=1, paces=PACES, blind=False, beside=None):
        self.setup, self.folder, self.seed = setup, Path(folder), seed
        self.world = beside.world if beside else World(seed, paces, setup.blocking)
        self.world.pooled = "pool" in setup.settings
        self.drive = beside.drive if beside else Drive(self.world)
        self.cluster = beside.cluster if beside else Cluster(self.world)
        self.bucket = beside.bucket if beside else Bucket(self.world)
        self.audit = Audit(self, audit_every)
        self.counts = Counter()
        self.trace = xxh3_64()  # Of every step, to show that a replay is exact.
        self.machine = this_machine()  # Only on its own can it be known to have ended.
        self.checkpoint = 0  # Which model the engine is started with.
        self.adapters = beside.adapters if beside and beside.folder == self.folder else {}
        self.purges = beside.purges if beside else Counter()  # By salt.
        self.cache, self.runtimes, self.workers = None, [], []
        self.scheduler = None
        self._blind = blind
        self._names = itertools.count()

    def __enter__(self):
        with contextlib.ExitStack() as stack:
            self.folder.mkdir(parents=True, exist_ok=True)
            # An adapter's path is in its hashes, so it has to be the same in every replay.
            stack.enter_context(contextlib.chdir(self.folder))
            stack.enter_context(self.drive.installed())
            if self.setup.remote_blocks:
                stack.enter_context(self.bucket.installed(self.folder, self.setup.span))
            if self.setup.ray:
                stack.enter_context(self.cluster.installed())
            clock = SimpleNamespace(monotonic=lambda: self.world.now)
            stack.enter_context(mock.patch.object(runner_hooks, "time", clock, create=True))
            stack.enter_context(
                mock.patch.object(_budget, "PIECE_BYTES", self.setup.piece_blocks * 4096)
            )
            stack.enter_context(mock.patch.object(costs, "LEAST_SECONDS", self.setup.patience))
            stack.enter_context(mock.patch.object(_generated, "BUSY_FILLS", self.setup.busy_fills))
            stack.enter_context(
                mock.patch.object(deferred, "BUSY_REQUESTS", self.setup.busy_requests)
            )
            stack.enter_context(mock.patch.object(read_ahead, "_WASTE", self.setup.waste))
            if self.setup.patience < 0.1:  # Prompts here are too short to give many reads.
                stack.enter_context(mock.patch.object(lanes, "_LEAST_SAMPLES", 1))
            stack.callback(self.crash)
            for name in () if self.adapters else ("red", "blue"):
                self.write_adapter(name)
            self.start()
            self._exit = stack.pop_all()
        return self

    def __exit__(self, kind, *_):
        with self._exit:
            if not kind:
                self.finish_device_work()

    def write_adapter(self, name):
        self.adapters[name] = content = f"{name} {next(self._names)}"
        (folder := self.folder / "adapters" / name).mkdir(parents=True, exist_ok=True)
        (folder / "adapter_model.safetensors").write_text(content)

    def start(self):
        setup, world = self.setup, self.world
        self.surprises, self.jobs, self.workers, self._in_flight = [], {}, [], deque()
        self.config = config = shapes.engine_config(setup, self.checkpoint)
        config.kv_transfer_config = KVTransferConfig(
            kv_connector="RigConnector",
            kv_connector_module_path=RigConnector.__module__,
            kv_role="kv_both",
            kv_connector_extra_config=shapes.connector_settings(setup, self.folder),
        )
        for rank in range(setup.tp * setup.pp):
            self.workers.append(Worker.start(world, setup, config, rank, self.surprises))
        caches, block_size = shapes.cache_config(setup, config, 0)
        self.runtimes = [
            *(w.runtime for w in self.workers),
            SimulatedRuntime(world, None, self.surprises),
        ]
        self.runtimes[-1].machine = self.machine
        RigConnector._runtime_type = staticmethod(lambda: self.runtimes[-1])
        self.scheduler = scheduler = (AsyncScheduler if setup.asynchronous else Scheduler)(
            config, caches, StructuredOutputManager(config), block_size, caches.hash_block_size
        )
        # The model has no encoder, but the scheduler needs a budget for one to let images in.
        scheduler.max_num_encoder_input_tokens = 1 << 20
        scheduler.encoder_cache_manager = type(scheduler.encoder_cache_manager)(1 << 20)
        self._shake_hands()
        self.cache = Inside(self.half.manager, self.half.cache, self.scheduler.connector._settings)
        world.caches.append(self.cache)
        init_none_hash(sha256)
        self._hasher = get_request_block_hasher(caches.hash_block_size, sha256, int(setup.eagle))
        self._aggregator = KVOutputAggregator(len(self.workers))
        self.model = Model(setup, shapes.block_tokens(setup, caches), self.seed, self._blind)
        self.model.weights = self.checkpoint, 0
        self.model.adapters = dict(self.adapters)
        self._progress, self._idle = world.now, 0.001
        self.audit.start()
        if setup.is_checked:
            assert world.wait(self.cache.has_checked_weights, 10)

    def crash(self):
        """Nothing that was queued gets done, and writes that are stuck stay half done."""
        self.drive.kill_stuck_calls()
        self.world.caches[:] = [cache for cache in self.world.caches if cache is not self.cache]
        self.world.drop_work(self.runtimes)
        if self.scheduler and hasattr(self.scheduler.connector, "_scheduler"):
            self.counts.update(self.totals)
        for worker in self.workers:
            worker.device.forget()
            worker.connector.shutdown()
        for runtime in self.runtimes[-1:]:
            runtime.close()
        self.world.drop_work(self.runtimes)
        self.scheduler, self.workers, self.runtimes = None, [], []
        self.cluster.actors.clear()
        self.cluster.workers.clear()

    def restart(self, **changes):
        self.finish_device_work()
        self.crash()
        self.setup = self.setup.but(**changes)
        self.start()

    @property
    def half(self):
        return self.scheduler.connector._scheduler

    @property
    def totals(self):
        return self.cache.stats.totals

    @property
    def busy(self):
        return bool(self._in_flight) or self.scheduler.has_requests()

    def submit(self, job):
        if not self.busy:
            self.note_progress()
        job.name, job.era = f"r{next(self._names)}", self.purges[job.salt]
        self.jobs[job.name] = job
        request = job.request(self._hasher, self.world.now)
        self.audit.expect(job, request)
        self.scheduler.add_request(request)
        return job

    def note_progress(self):
        """The time since its last step is no sign that it is stuck."""
        self._progress = self.world.now

    def abort(self, job):
        self.scheduler.finish_requests(job.name, RequestStatus.FINISHED_ABORTED)
        self.jobs.pop(job.name).done = True

    def run(self, *jobs):
        """Serve these jobs together. Gives the tokens that each found cached."""
        for job in jobs:
            self.submit(job)
        self.drain()
        return [job.cached for job in jobs]

    def drain(self):
        while self.busy:
            self.step()

    def step(self):
        """Dispatch a step if there is room for one, or else take the oldest one's output."""
        scheduler, depth = self.scheduler, self.config.max_concurrent_batches
        if releases.should_schedule(scheduler) or not self._in_flight:
            if not scheduler.has_requests():
                return
            self._dispatch(scheduler.schedule())
            if len(self._in_flight) < depth and releases.should_schedule(scheduler):
                return
        self._collect(*self._in_flight.popleft())

    def call_workers(self, method, *args):
        replies = [w.calls.submit(partial(getattr(w, method), *args)) for w in self.workers]
        return self._results(replies)

    def finish_device_work(self):
        for worker in self.workers:
            worker.device.model.synchronize()
        self._raise_surprises()

    def settle(self):
        """Let all work end, without one step more than the requests need, and look for leaks."""
        self.drain()
        if not self.world.wait(self.audit.is_quiet, 2 * STUCK_SECONDS):
            raise Stuck("transfers are still under way in an idle engine")
        self.finish_device_work()
        self.audit.at_rest()

    def wait_until_stored(self):
        return all(self.call_workers("kvtier_wait_until_stored", 60.0))

    def wait_for_disk(self):
        if self.cache.disk and not self.world.wait(self._disk_is_settled, 400):
            raise Stuck(f"the disk tier has not come back: {self.cache.disk.summary}")

    def reset(self, running=False, connector=False):
        # vLLM itself cannot free blocks of steps under way, and raises if it is asked to.
        while running and self._in_flight and self.scheduler.defer_block_free:
            self._collect(*self._in_flight.popleft())
        done = self.scheduler.reset_prefix_cache(running, connector)
        self._progress = self.world.now
        return done

    def pause(self, mode):
        if mode == "abort":
            for job in list(self.jobs.values()):
                self.abort(job)
        keep = mode == "keep"
        self.scheduler.set_pause_state(PauseState.PAUSED_ALL if keep else PauseState.PAUSED_NEW)
        self.drain()
        self.call_workers("synchronize_device")

    def resume(self):
        self.scheduler.set_pause_state(PauseState.UNPAUSED)
        self._progress = self.world.now

    def sleep(self, mode="abort", connector=True):
        self.pause(mode)
        engine = mock.Mock(scheduler=self.scheduler)
        engine.reset_prefix_cache = lambda reset_running_requests, reset_connector: self.reset(
            reset_running_requests, reset_connector
        )
        EngineCore._reset_caches(engine, reset_connector=connector)
        self.call_workers("sleep")

    def wake_up(self):
        self.call_workers("wake_up")
        self._shake_hands()
        self.resume()

    def reload_weights(self, call="reload_weights", number=None):
        """Unless the device was empty, the caller must reset it and then clear `model.mixed`.

        No hook sees the call `set_weights`. The checkpoint's own weights have the number 0.
        """
        empty = self.half._pool.is_empty()
        number = next(self._names) + 1 if number is None else number
        self.call_workers(call, number)
        self.model.weights, self.model.mixed = (self.checkpoint, number), not empty

    def shard_folders(self):
        return sorted(path.parent for path in self.folder.glob("drive*/*/data"))

    def _shake_hands(self):
        handshakes = {w.place: w.get_kv_connector_handshake_metadata() for w in self.workers}
        self.scheduler.connector.set_xfer_handshake_metadata_pp_aware(handshakes)

    def _disk_is_settled(self):
        return self.cache.disk.state in ("ready", "off")

    def _dispatch(self, output):
        checkpoints = releases.inner_checkpoints(self.scheduler, output)
        work = self.model.plan(output, self.jobs, checkpoints)
        replies = [w.calls.submit(partial(w.execute_model, output, work)) for w in self.workers]
        self._in_flight.append((output, replies))
        step = output.kv_connector_metadata.step
        self.trace.update(repr((self.world.now, output.num_scheduled_tokens, step)).encode())
        self.counts["preemptions"] += len(output.preempted_req_ids)

    def _collect(self, output, replies):
        steps = self._results(replies)
        if (due := max(step.due for step in steps)) > self.world.now:
            self.world.pass_time(due - self.world.now)
        for step in steps:
            if step.take:
                step.take(step.output)
        result = self._aggregator.aggregate([step.output for step in steps])
        # The order of a set of strings differs from process to process.
        if report := result.kv_connector_output:
            report.finished_recving = dict.fromkeys(sorted(report.finished_recving or ())).keys()
        for batch in self.scheduler.update_from_output(output, result).values():
            for news in batch.outputs:
                self._hear(news)
        if self.setup.eagle and not self.setup.asynchronous:
            drafts = [[1] * shapes.DRAFTS for _ in result.req_ids]
            self.scheduler.update_draft_token_ids(DraftTokenIds(result.req_ids, drafts))
        self.counts["steps"] += 1
        self.audit.after_step()
        if output.total_num_scheduled_tokens:
            self._idle = 0.001
            self.counts["forward passes"] += 1
        else:  # The real engine sleeps 1 ms. Longer and longer sleeps keep a long wait cheap.
            self.world.pass_time(self._idle)
            self._idle = min(self._idle * 1.3, 0.25)
        if self.world.now > self._progress + STUCK_SECONDS:
            raise Stuck(f"no token for {self.world.now - self._progress:.0f} s")

    def _hear(self, news):
        job, self._progress = self.jobs[news.request_id], self.world.now
        job.answer += news.new_token_ids
        if news.finished:
            assert job.answer == job.tokens[len(job.prompt) :][: job.outputs], news.finish_reason
            job.transfer_params = news.kv_transfer_params
            self.jobs.pop(job.name).done = True
            self.counts["requests"] += 1

    def _results(self, replies):
        for reply in replies:
            if not self.world.wait(reply.done, 600):
                raise Stuck("a worker has not answered")
        self._raise_surprises()
        return [reply.result() for reply in replies]

    def _raise_surprises(self):
        for surprise in (*self.surprises, *self.cluster.surprises):
            raise surprise
