"""The one place where tests reach into a manager: to check its state, or to arrange a rare one."""

from kvtier.tiering._disk.spec import DiskSpec
from kvtier.tiering._interfaces import DrainTerms
from kvtier.tiering._ledger.table import GPU, HOST
from kvtier.tiering._remote.spec import RemoteSpec
from kvtier.tiering._scheduler.lookup import share_tokens


def tokens_by_source(hit):
    return share_tokens(hit.end - hit.start, hit.blocks_by_source())


class Inside:
    def __init__(self, manager, client=None, settings=None):
        """An engine also has an `EngineClient`."""
        self.manager, self.client, self.parts = manager, client, manager.parts
        if settings:
            self.settings = settings.common
            self.disk_settings = settings.of(DiskSpec)
            self.remote_settings = settings.of(RemoteSpec)
        self.loads, self.events, self.offloader = manager.loads, manager.events, manager.offloader
        self.admission, self.deferred = self.loads.admission, manager.deferred
        self.leases, self.memory_eraser = manager.requests.leases, manager.memory_eraser
        self.tiers = {tier.name: tier for tier in manager.tiers}
        self.disk = self.tiers["disk"].files if "disk" in self.tiers else None
        self.writer = next(iter(manager.sinks.writers), None)

    def __getattr__(self, name):
        return getattr(self.parts, name)

    @staticmethod
    def of(llm):
        return Inside.of_connector(llm.llm_engine.engine_core.engine_core.scheduler.connector)

    @staticmethod
    def of_connector(connector):
        half = connector._scheduler
        return Inside(half.manager, half.cache, connector._settings)

    @property
    def told_to_vllm(self):
        """The tracker behind vLLM's own stream, once that has asked."""
        return self.client._changes and self.client._changes.tracker

    @property
    def is_locked(self):
        return self.manager.lock._is_owned()

    @property
    def is_erasing(self):
        return not self.memory_eraser._turn._free

    @property
    def read_ahead_blocks(self):
        account = self.loads.read_ahead._account
        return account.held if account else 0

    def has_checked_weights(self):
        """It asks for a check, as a request's lookup does."""
        return self.arrange(self.manager.weights.before_lookup).name == "KNOWN"

    def paused(self):
        """A `with` block in which no background work runs."""
        return self.manager.lock

    def arrange(self, change, *args):
        """Call it as a worker's handler is called, with the lock held."""
        return self.manager.call_locked(lambda: change(*args))

    def run(self, task):
        return self.manager.run(task, 60)

    def flush(self, seconds):
        terms = DrainTerms(self.tasks.deadline(seconds))
        return self.manager.run(self.manager.drain.flush(terms), seconds)

    def copy_device_to_host(self):
        ledger = self.ledger
        self.arrange(
            lambda: self.offloader.copy_to_host(ledger.blocks.where(ledger.states.tiers, GPU))
        )

    def forget(self, tiers=HOST):
        """Empty the device, and these tiers."""
        self.client.reset_device()
        self.arrange(self.ledger.clear, tiers)
