"""vLLM's real scheduler on simulated time, serving a trace whose requests have durations.

A request waits until the scheduler starts it, is prefilled at a fixed rate, and then keeps its
blocks until its duration is over. Its answer comes in one piece, so that decoding costs no steps.
A conversation's next turn is as late as that answer.
"""

import math
import random
from dataclasses import dataclass
from heapq import heappop, heappush
from typing import NamedTuple

import numpy as np
from vllm import SamplingParams
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus
from vllm.v1.structured_output import StructuredOutputManager

from kvtier.cli._simulate.arrivals import Arrivals
from tests.rig import shapes
from tests.rig.world import World

TOKENS_A_SECOND = 200_000
STEP_SECONDS = 0.01
STEP_TOKENS = 16_384
_EMPTY_STEP_SECONDS = 0.001
_BACKGROUND_SECONDS = 0.00002
_LONGEST_PAUSE = 60.0
_STOP_TOKEN = 1
_TOOL_CALL_ENDS = 2


class Figures(NamedTuple):
    """Hit rates are shares of all prompt tokens, and times are in seconds."""

    hit_rate: float
    mean_first_token: float
    p99_first_token: float
    lost_in_queue: float  # It was cached when its request arrived, and did not hit.
    lost_though_it_fit: float  # The same, of requests whose whole queue had room in the host tier.
    estimated_gains: dict  # By a factor of the host tier's size.


@dataclass(slots=True)
class _Job:
    traced: object
    arrived: float
    cached_on_arrival: int = 0  # In tokens, like `hit`.
    did_fit: bool = False
    hit: int | None = None
    started: float = 0.0
    first_token: float | None = None


class Engine:
    def __init__(self, block_size, device_blocks, host_blocks, make_connector):
        self._setup = setup = shapes.Setup(
            block_size=block_size,
            device_blocks=device_blocks,
            host_blocks=host_blocks,
            longest=device_blocks * block_size,
            step_tokens=STEP_TOKENS,
            most_requests=256,
            vllm_events=False,
        )
        self._world = World(0, paces=(_BACKGROUND_SECONDS,))
        self._world.steady = True
        config = shapes.engine_config(setup, 0)
        self._connector = make_connector(self._world, setup, config)
        caches, size = shapes.cache_config(setup, config, 0)
        self._scheduler = Scheduler(config, caches, StructuredOutputManager(config), size, size)
        self._connector.connect(self._scheduler)
        self._has_put_off = False  # Whether the connector has deferred a request in this step.
        self._look_up = self._scheduler.connector.get_num_new_matched_tokens
        self._scheduler.connector.get_num_new_matched_tokens = self._watch_lookup
        self._jobs = {}
        self._ends = []  # A heap of each answered request's last moment, and its name.
        self._queued_tokens = 0  # What the waiting requests had cached when they arrived.
        self._chance = random.Random(0)

    def serve(self, requests):
        world = self._world
        began = world.now
        arrivals = Arrivals(requests, waits_for_answers=True)
        pause = _EMPTY_STEP_SECONDS
        while True:
            while self._ends and self._ends[0][0] <= world.now:
                _, name = heappop(self._ends)
                self._finish(name)
                arrivals.note_end(int(name), world.now - began)
            while (arrived := began + arrivals.next_time) <= world.now:
                number = arrivals.take()
                self._submit(str(number), requests[number], arrived)
            if self._step():
                pause = _EMPTY_STEP_SECONDS
                continue
            if len(self._jobs) == len(requests) and not self._scheduler.requests:
                break
            arrival = began + arrivals.next_time
            next_event = min(arrival, self._ends[0][0] if self._ends else math.inf)
            if self._waits_for_connector() or next_event == math.inf:
                assert pause < _LONGEST_PAUSE or next_event < math.inf, "the engine stands still"
                next_event = min(next_event, world.now + pause)
                pause = min(4 * pause, _LONGEST_PAUSE)
            world.pass_time(max(next_event - world.now, 0) + 1e-9)
        self._scheduler.shutdown()
        return self._figures()

    def _watch_lookup(self, *arguments):
        tokens, is_async = self._look_up(*arguments)
        self._has_put_off |= tokens is None
        return tokens, is_async

    def _waits_for_connector(self):
        """If it does not, nothing changes before the next request arrives or ends."""
        statuses = (request.status for request in self._scheduler.requests.values())
        return self._has_put_off or RequestStatus.WAITING_FOR_REMOTE_KVS in statuses

    def _submit(self, name, traced, arrived):
        size = self._setup.block_size
        known = [bytes(24) + block.tobytes() for block in traced.hashes]

        def hash_blocks(request):
            """The blocks that have any of the answer are this request's alone."""
            numbers = range(len(request.block_hashes), request.num_tokens // size)
            return [known[n] if n < len(known) else self._chance.randbytes(32) for n in numbers]

        sampling = SamplingParams(max_tokens=traced.output_tokens + 8, ignore_eos=True)
        tokens = np.zeros(traced.input_tokens, np.int32)
        request = Request(name, tokens, sampling, None, block_hasher=hash_blocks)
        self._scheduler.add_request(request)
        blocks = min(self._connector.cached_blocks(request), (traced.input_tokens - 1) // size)
        self._queued_tokens += blocks * size
        did_fit = self._queued_tokens <= self._setup.host_blocks * size
        self._jobs[name] = _Job(traced, arrived, blocks * size, did_fit)

    def _finish(self, name):
        """As in real models, tool calls end alike, and other answers in many ways."""
        is_tool_call = self._jobs[name].traced.finish_reason == "tool_calls"
        word = _TOOL_CALL_ENDS + int(self._chance.paretovariate(0.7)) % 1000
        last_tokens = [_TOOL_CALL_ENDS if is_tool_call else word, _STOP_TOKEN]
        self._scheduler.requests[name].append_output_token_ids(last_tokens)
        self._scheduler.finish_requests(name, RequestStatus.FINISHED_STOPPED)

    def _step(self):
        """Returns whether it has computed or loaded anything."""
        world = self._world
        self._has_put_off = False
        plan = self._scheduler.schedule()
        for new in plan.scheduled_new_reqs:
            job = self._jobs[new.req_id]
            if job.hit is None:
                job.hit = new.num_computed_tokens
                job.started = world.now
                self._queued_tokens -= job.cached_on_arrival
        self._connector.begin_step(plan)
        tokens = plan.total_num_scheduled_tokens
        seconds = max(tokens / TOKENS_A_SECOND, STEP_SECONDS)
        world.pass_time(seconds if tokens else _EMPTY_STEP_SECONDS)
        names = list(plan.num_scheduled_tokens)
        report = self._connector.end_step(plan)
        answered = list(filter(self._has_first_token, names))
        sampled = [[0] if name in answered else [] for name in names]
        output = ModelRunnerOutput(names, sampled_token_ids=sampled, kv_connector_output=report)
        self._scheduler.update_from_output(plan, output)
        for name in answered:
            self._answer(name)
        return bool(tokens or report.finished_recving)

    def _has_first_token(self, name):
        is_prefilled = not self._scheduler.requests[name].is_prefill_chunk
        return is_prefilled and self._jobs[name].first_token is None

    def _answer(self, name):
        """Give the request all of its answer but the first token and the last two."""
        job = self._jobs[name]
        job.first_token = self._world.now
        self._scheduler.requests[name].append_output_token_ids([0] * (job.traced.output_tokens - 3))
        heappush(self._ends, (job.started + job.traced.duration, name))

    def _figures(self):
        jobs = self._jobs.values()
        tokens = sum(job.traced.input_tokens for job in jobs)
        waits = [job.first_token - job.arrived for job in jobs]
        gains = self._connector.estimated_gains()
        lost = {id(job): max(job.cached_on_arrival - job.hit, 0) for job in jobs}
        return Figures(
            hit_rate=sum(job.hit for job in jobs) / tokens,
            mean_first_token=float(np.mean(waits)),
            p99_first_token=float(np.percentile(waits, 99)),
            lost_in_queue=sum(lost.values()) / tokens,
            lost_though_it_fit=sum(lost[id(job)] for job in jobs if job.did_fit) / tokens,
            estimated_gains={n: gain / tokens for n, gain in gains.items()},
        )
