"""A vLLM worker, as far as the connector can tell: the same calls in the same order."""

import copy
import itertools
from functools import partial

from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
from vllm.v1.outputs import KVConnectorOutput, ModelRunnerOutput
from vllm.v1.worker.utils import add_kv_sharing_layers_to_kv_cache_groups

from kvtier.kv_connector import KVTierConnector

from .model import Memory
from .shapes import cache_config
from .streams import LazyDevice
from .world import SimulatedRuntime

_class_numbers = itertools.count()


class RigConnector(KVTierConnector):
    """Its runtime and device are set just before each one is built."""


class Worker:
    def __init__(self, world, setup, config, rank, surprises):
        self.place = stage, shard = divmod(rank, setup.tp)
        config = copy.copy(config)
        config.parallel_config = parallel = copy.copy(config.parallel_config)
        parallel.rank, parallel.worker_cls = rank, f"{__name__}.{type(self).__name__}"
        caches, _ = cache_config(setup, config, stage)
        self.memory = Memory(setup, caches, shard // caches.kv_tp_replicas)
        tensors = dict(self.memory.tensors)
        if setup.sharing:
            owner = next(iter(tensors))
            add_kv_sharing_layers_to_kv_cache_groups({"sharer": owner}, caches.kv_cache_groups)
            tensors["sharer"] = tensors[owner]

        def make_device(groups):
            self.device = LazyDevice(world, rank, surprises, groups)
            return self.device

        self.runtime = SimulatedRuntime(world, rank, surprises)
        self.calls = self.runtime.pool("worker", 1)
        world.paces.setdefault(("worker", rank), world.random.choice((0.0002, 0.001, 0.003)))
        RigConnector._runtime_type = staticmethod(lambda: self.runtime)
        RigConnector._device_type = staticmethod(make_device)
        self.connector = RigConnector(config, KVConnectorRole.WORKER, caches)
        self.connector.register_kv_caches(tensors)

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
    def rank(self):
        return self.connector._worker._rank

    def execute_model(self, output, work):
        """The result does not wait for the device: a drafter's work outlasts the sampled tokens."""
        connector, stream = self.connector, self.device.model
        assert self.device.mapped or not work.sampled
        if work.sampled:
            stream.put(partial(self._compute, self.memory.prepare, output, work))
        connector.handle_preemptions(output.kv_connector_metadata)
        connector.bind_connector_metadata(output.kv_connector_metadata)
        if work.sampled:
            stream.put(partial(self._compute, self.memory.forward, work))
        connector.start_load_kv(None)
        connector.wait_for_save()
        results = connector.get_transfer_results(output.finished_req_ids)
        report = KVConnectorOutput(
            finished_recving=results.finished_recving or None,
            failed_recving=results.failed_recving,
            kv_connector_worker_meta=connector.build_connector_worker_meta(),
        )
        connector.clear_connector_metadata()
        sampled = [list(tokens) for tokens in work.sampled.values()]
        return ModelRunnerOutput(list(work.sampled), sampled, kv_connector_output=report)

    def _compute(self, kernel, *args):
        # Whoever waits for the stream runs this, and might take an error for a fault of its own.
        try:
            kernel(*args)
        except Exception as error:
            self.runtime.surprises.append(error)

    def reload_weights(self):
        pass

    def synchronize_device(self):
        self.device.synchronize()

    def sleep(self):
        self.connector.unregister_kv_caches()
        self.device.mapped = False
        self.memory.scrap()

    def wake_up(self):
        self.device.mapped = True
        self.connector.restore_kv_caches()
