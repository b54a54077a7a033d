"""What stands behind vLLM's scheduler in a replay. Copies take no time for either connector."""

from unittest import mock

from vllm.config import KVTransferConfig
from vllm.distributed.kv_transfer.kv_connector.v1.offloading.common import OffloadingWorkerMetadata
from vllm.v1.outputs import KVConnectorOutput

from kvtier.tiering._usage.other_sizes import FACTORS
from tests.rig import shapes
from tests.rig.worker import RigConnector, Worker
from tests.rig.world import SimulatedRuntime

_TOKEN_BYTES = 64  # Of the simulation's model.


class Kvtier:
    """Both halves of the real connector, on simulated time. Its worker moves no bytes."""

    def __init__(self, world, setup, config):
        self._world = world
        self._surprises = []
        config.kv_transfer_config = KVTransferConfig(
            kv_connector="RigConnector",
            kv_connector_module_path=RigConnector.__module__,
            kv_role="kv_both",
            kv_connector_extra_config=shapes.connector_settings(setup, None),
        )
        self._worker = Worker.start(world, setup, config, 0, self._surprises)
        runtime = SimulatedRuntime(world, None, self._surprises)
        RigConnector._runtime_type = staticmethod(lambda: runtime)

    def connect(self, scheduler):
        handshake = self._worker.get_kv_connector_handshake_metadata()
        scheduler.connector.set_xfer_handshake_metadata_pp_aware({(0, 0): handshake})
        self._connector = scheduler.connector
        self._worker.device._copy = lambda *_: None

    def cached_blocks(self, request):
        """How long a hit the request would have if it started now."""
        half = self._connector._scheduler
        ledger = half.manager.parts.ledger
        rows = ledger.rows(half._entries[request.request_id].state.prompt, 0)
        return (*ledger.where.tiers_of(rows), 0).index(0)

    def estimated_gains(self):
        """By the factor of the host tier's size: the tokens that `top` expects it to add."""
        totals = self._connector._scheduler.manager.totals()
        present = totals["estimated_hit_tokens:present"]
        return {
            n: totals[f"estimated_hit_tokens:cpu_{name}"] - present for name, n in FACTORS.items()
        }

    def begin_step(self, plan):
        connector = self._worker.connector
        connector._worker.before_step(plan.kv_connector_metadata)
        connector.handle_preemptions(plan.kv_connector_metadata)
        connector.wait_for_save()

    def end_step(self, plan):
        assert not self._surprises and not self._connector._switch.tripped, self._surprises
        connector = self._worker.connector
        loads = connector.get_transfer_results(plan.finished_req_ids)
        assert not loads.failed_recving
        return KVConnectorOutput(
            finished_recving=dict.fromkeys(sorted(loads.finished_recving)).keys(),
            kv_connector_worker_meta=connector.build_connector_worker_meta(),
        )


class Offloading:
    """The scheduler's side of vLLM's `OffloadingConnector`. Each copy ends with its step."""

    def __init__(self, world, setup, config, policy):
        config.kv_transfer_config = KVTransferConfig(
            kv_connector="OffloadingConnector",
            kv_role="kv_both",
            kv_connector_extra_config={
                "cpu_bytes_to_use": setup.host_blocks * setup.block_size * _TOKEN_BYTES,
                "eviction_policy": policy,
            },
        )
        self._host_blocks = setup.host_blocks
        # It asks which kind of GPU there is, though only its workers would use that.
        self._no_gpu = mock.patch("vllm.v1.kv_offload.cpu.spec.get_device_runtime")
        self._no_gpu.start()

    def connect(self, scheduler):
        self._no_gpu.stop()
        assert scheduler.connector.scheduler.manager._num_chunks == self._host_blocks

    def cached_blocks(self, request):
        """This is not measured, since a lookup would change what the connector keeps."""
        return 0

    def estimated_gains(self):
        return {}

    def begin_step(self, plan):
        pass

    def end_step(self, plan):
        jobs = plan.kv_connector_metadata
        completed = dict.fromkeys([*jobs.load_jobs, *jobs.store_jobs], 1)
        return KVConnectorOutput(
            finished_recving={job.req_id: None for job in jobs.load_jobs.values()}.keys(),
            kv_connector_worker_meta=OffloadingWorkerMetadata(completed),
        )
