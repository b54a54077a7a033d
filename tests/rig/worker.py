"""A vLLM worker, as far as the connector can tell: the same calls in the same order."""

import copy
import itertools
from functools import partial
from typing import NamedTuple
from unittest import mock

import torch
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.worker.gpu import kv_connector as runner_hooks
from vllm.v1.worker.utils import add_kv_sharing_layers_to_kv_cache_groups

from kvtier.kv_connector import KVTierConnector

from . import releases
from .model import Memory
from .releases import POLLS_FOR_LOADS
from .shapes import cache_config
from .streams import LazyDevice
from .world import SimulatedRuntime

_class_numbers = itertools.count()


class RigConnector(KVTierConnector):
    """Its runtime and device are set just before each one is built."""


class Pending(NamedTuple):
    """A step's output. Once it is `due`, `take` adds the results that vLLM has been holding."""

    output: ModelRunnerOutput
    due: float = 0.0
    take: object = None


class Worker:
    def __init__(self, world, setup, config, rank, surprises):
        self.place = stage, shard = divmod(rank, setup.tp)
        config = copy.copy(config)
        config.parallel_config = parallel = copy.copy(config.parallel_config)
        parallel.rank, parallel.worker_cls = rank, f"{__name__}.{type(self).__name__}"
        caches, _ = cache_config(setup, config, stage)
        larger = setup.but(device_blocks=setup.device_blocks + 5)
        reserved = cache_config(larger, config, stage)[0] if setup.extensible else None
        self.memory = Memory(setup, caches, shard // caches.kv_tp_replicas, reserved)
        # The stand-in model does not read it. The rig changes it when it changes that one's KV.
        self.model = torch.nn.ParameterDict({"weight": torch.zeros(4)}).requires_grad_(False)
        tensors = dict(self.memory.tensors)
        if setup.sharing:
            owner = next(iter(tensors))
            add_kv_sharing_layers_to_kv_cache_groups({"sharer": owner}, caches.kv_cache_groups)
            tensors["sharer"] = tensors[owner]

        def make_device(groups):
            self.device = LazyDevice(world, rank, surprises, groups)
            return self.device

        self.runtime = SimulatedRuntime(world, rank, surprises)
        self.calls = self.runtime.thread_pool("worker", 1)
        world.paces.setdefault(("worker", rank), world.random.choice((0.0002, 0.001, 0.003)))
        RigConnector._runtime_type = staticmethod(lambda: self.runtime)
        RigConnector._device_type = staticmethod(make_device)
        self.connector = RigConnector(config, KVConnectorRole.WORKER, caches)
        with mock.patch.object(runner_hooks, "get_kv_transfer_group", lambda: self.connector):
            self.hooks = releases.runner_hooks(config, caches, tensors)

    @staticmethod
    def start(*args):
        """The connector hooks its worker's class, so each gets one, as if in its own process."""
        name = f"Worker{next(_class_numbers)}"
        globals()[name] = own = type(name, (Worker,), {})
        try:
            return own(*args)
        finally:
            del globals()[name]

    @property
    def cache(self):
        return self.connector._worker._worker

    @property
    def disk(self):
        return self.cache._handlers._known["open_disk"][0].__self__

    @property
    def shard(self):
        return self.disk.shard

    @property
    def loader(self):
        return self.cache._loader

    def execute_model(self, output, work):
        """The result does not wait for the device: a drafter's work outlasts the sampled tokens."""
        hooks, stream, world = self.hooks, self.device.model, self.runtime.world
        if POLLS_FOR_LOADS and output.has_pending_kv_transfers:
            world.at(world.now + world.delay("poll"), lambda: self.calls.submit(self._poll))
        releases.before_block_writes(hooks, output)
        if not work.sampled:  # A copy, as between processes: vLLM's empty output is a constant.
            return Pending(copy.copy(hooks.no_forward(output)))
        assert self.device.mapped
        stream.put(partial(self._compute, self.memory.prepare, output, work))
        hooks.pre_forward(output)
        stream.put(partial(self._compute, self.memory.forward, work))
        take = POLLS_FOR_LOADS and hooks.transfer_results_taker()
        report = hooks.post_forward(output.finished_req_ids)
        sampled = [list(tokens) for tokens in work.sampled.values()]
        result = ModelRunnerOutput(list(work.sampled), sampled, kv_connector_output=report)
        return Pending(result, stream.record().due if world.blocking else 0.0, take)

    def _poll(self):
        if self.hooks.next_poll_time() is not None:
            self.hooks.poll()

    def _compute(self, kernel, *args):
        # Whoever waits for the stream runs this, and might take an error for a fault of its own.
        try:
            kernel(*args)
        except Exception as error:
            self.runtime.surprises.append(error)

    def get_model(self):
        return self.model

    def get_draft_model(self):
        return None

    def get_kv_connector_handshake_metadata(self):
        return self.connector.get_handshake_metadata()

    def set_weights(self, number):
        """As a trainer does, unseen by any hook."""
        self.model["weight"].data.fill_(number)

    def reload_weights(self, number):
        self.set_weights(number)

    def synchronize_device(self):
        self.device.synchronize()

    def sleep(self):
        self.connector.unregister_kv_caches()
        self.device.mapped = False
        self.memory.scrap()

    def wake_up(self):
        self.device.mapped = True
        self.connector.restore_kv_caches()
