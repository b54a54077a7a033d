"""Simulated engines that have one tier below host memory, of which they know only the spec."""

import contextlib
import time

from kvtier.tiering._registry import metric_series, parse_settings
from kvtier.tiering._scheduler.metrics import all_series, idle_levels
from tests.rig.engine import Rig
from tests.rig.moves import job, served
from tests.rig.purges import command, purge_of, receipts_in
from tests.rig.shapes import SHAPES

from .kinds import BLOCK_TOKENS, ROOMY, capacity_of, registered

# A tier may store in large steps, and need not trouble another machine for a short prompt.
HIT = 256
BLOCKS = HIT // BLOCK_TOKENS
QUICK = (0.00002, 0.0003, 0.002)  # At these paces, every answer comes in time.
NOTICE_SECONDS = 10.0  # Within this time an engine has opened its tier, and heard of the others.


def prompt(number, **options):
    """A job whose repeat can load `HIT` tokens."""
    return job(number, HIT + 7, **options)


def engine_setup(shape, settings, **changes):
    usual = {"longest": 2 * HIT, "step_tokens": HIT, "device_blocks": 64, "host_blocks": 160}
    return SHAPES[shape].but(settings=settings, **usual | changes)


def new_rig(setup, folder, beside=None):
    """The ledger's audit is off, and the model still checks every byte that it reads."""
    rig = Rig(setup, folder, audit_every=0, paces=QUICK, beside=beside)
    if beside is None:
        rig.world.now = float(int(time.time()))  # A tier may compare it with its files' times.
    return rig


def ask(rig, name, *args):
    """Call an engine as `kvtier drain` or `kvtier purge` does, and give its receipts."""
    reply = command(rig, name, *args, 60.0)
    assert rig.world.wait(reply.done, 100), f"the {name} has not ended"
    return receipts_in(reply)


def purge(rig, salt):
    return ask(rig, "purge", purge_of(rig.world, salt))


class Trial:
    """Engines that share a tier's folder and the stand-in for Ray. Use it in a `with` block.

    One engine computes and drains, and another reads. That serves for a tier that stores and for
    one that only lends what running engines hold.
    """

    def __init__(self, kind, folder):
        self.kind = kind
        self.stores = capacity_of(kind) is not None
        self.medium = folder / "medium"
        self._folder = folder
        self._rigs = []
        self._exit = contextlib.ExitStack()

    def __enter__(self):
        self.medium.mkdir(mode=0o700)
        self._exit.enter_context(registered(self.kind))
        return self

    def __exit__(self, error_type, *details):
        try:
            if error_type is None:
                for rig in self._rigs:
                    if rig.scheduler:
                        self._check_metrics(rig)
        finally:
            self._exit.__exit__(error_type, *details)

    @property
    def address(self):
        """What the commands are given."""
        return self.settings()[self.kind.switch]

    def settings(self, size=ROOMY, **common):
        return self.kind.trial_settings(self.medium, size) | common

    def spec(self, **options):
        return parse_settings(self.settings(**options)).of(self.kind)

    def engine(self, shape="full", checkpoint=0, **options):
        """Start an engine with empty memory, beside the others."""
        uses_ray = self.spec(**options).ray_use is not None
        setup = engine_setup(shape, self.settings(**options), ray=uses_ray)
        first = self._rigs[0] if self._rigs else None
        rig = new_rig(setup, self._folder / "engines", first)
        rig.checkpoint = checkpoint
        self._rigs.append(self._exit.enter_context(rig))
        rig.world.pass_time(NOTICE_SECONDS)
        return rig

    def drain(self, rig):
        receipt, *advice = ask(rig, "drain")
        assert all(each.advice and each.problem is None for each in advice)
        return receipt

    def fill(self, rig, *jobs):
        """Compute these jobs, and see that the tier has them."""
        for each in jobs:
            rig.run(each)
        receipt = self.drain(rig)
        assert receipt.problem is None, receipt.problem
        return rig

    def leave(self, rig):
        """Kill an engine if the tier stores blocks, so that only what it has stored is left."""
        if self.stores:
            self._check_metrics(rig)
            rig.crash()

    def filled(self, *jobs, **options):
        """Have an engine put these jobs into the tier, and leave."""
        self.leave(self.fill(self.engine(**options), *jobs))

    def hit(self, rig, each):
        """Run a job, and give the tokens that it did not compute, which must all be the tier's."""
        moved = served(rig, each)
        assert moved[f"hit_tokens:{self.kind.name}"] == each.cached, "another tier has served"
        if not each.cached:
            assert any(name.startswith("misses:") for name in moved), "a miss was not counted"
        return each.cached

    def _check_metrics(self, rig):
        """Every engine of every case must have reported only what the tier's spec declares."""
        own = all_series([self.kind.metrics])
        declared = {f"{name}:{value}" for name, series in own.items() for value in series.values}
        idle = idle_levels(metric_series())
        levels = rig.cache.manager.report().levels
        reported = {*rig.totals, *(name for name in levels if levels[name] != idle.get(name))}
        assert reported <= declared, f"undeclared metrics: {sorted(reported - declared)}"
