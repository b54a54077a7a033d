"""The one place where tests reach into a manager: to check its state, or to arrange a rare one."""

from kvtier.tiering._ledger.table import GPU, HOST
from kvtier.tiering._scheduler.lookup import share_tokens


def tokens_by_source(hit):
    return share_tokens(hit.end - hit.start, hit.blocks_by_source())


class Inside:
    def __init__(self, manager):
        self.manager, self.core = manager, manager._core
        self.loads, self.events = manager._loads, manager._events
        self.admission, self.chores = self.loads.admission, manager._chores
        self.leases, self.eraser = manager._leases, manager._eraser
        self.tiers = {tier.name: tier for tier in manager._tiers}
        self.disk = self.tiers["disk"].files if "disk" in self.tiers else None
        self.writer = manager._writers[0] if manager._writers else None

    def __getattr__(self, name):
        return getattr(self.core, name)

    @staticmethod
    def of(llm):
        scheduler = llm.llm_engine.engine_core.engine_core.scheduler
        return Inside(scheduler.connector._scheduler.manager)

    @property
    def told_to_vllm(self):
        """The tracker behind vLLM's own stream, once that has asked."""
        return self.manager._changes and self.manager._changes.tracker

    @property
    def is_locked(self):
        return self.manager._lock._is_owned()

    def has_checked_weights(self):
        """It asks for a check, as a request's lookup does."""
        return self.arrange(self.manager._weights.before_lookup).name == "KNOWN"

    def paused(self):
        """A `with` block in which no background work runs."""
        return self.manager._lock

    def arrange(self, change, *args):
        """Call it as a worker's handler is called, with the lock held."""
        return self.manager._locked(lambda: change(*args))

    def run(self, task):
        return self.manager._run(task, 60)

    def copy_device_to_host(self):
        ledger = self.ledger
        self.arrange(lambda: self.offloader.stage(ledger.blocks.where(ledger.states.tiers, GPU)))

    def forget(self, tiers=HOST):
        """Empty the device, and these tiers."""
        self.manager.reset_device()
        self.arrange(self.ledger.clear, tiers)
