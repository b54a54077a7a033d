"""Notices that a worker's weights have changed, even if vLLM was not told of it.

A *check* compares checksums of all the weights. A *sample* compares only a few bytes of some of
them, and is cheap enough for the model's thread. A *lull* is a pause between steps, in which
somebody could have changed the weights.
"""

import random
import threading
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple, Protocol

import torch

from ...tiering._runtime import Weighing
from ...tiering._worker.copy.device import streams_on
from .checksums import checksums, sample

_SAMPLED = 48  # Each parameter in a sample takes some of the model's thread's time.


class Weight(NamedTuple):
    tensor: torch.Tensor
    experts: int = 0  # If set, the tensor has this many experts, which may move between ranks.


Checksums = dict[str, list[int]]
"""By a weight's name: one checksum, or one for each of its experts."""


class Model(Protocol):
    """A worker's weights as they are now."""

    device: torch.device

    def weights(self) -> Mapping[str, Weight]: ...

    def steady_parameters(self) -> list[Callable[[], torch.Tensor]]:
        """For each parameter on the device, a call that fetches it.

        Experts are left out, since vLLM may move them between ranks.
        """

    def hides_weights(self) -> bool:
        """Whether the model also has weights that cannot be read."""

    def from_all_ranks(self, experts: Checksums) -> Iterable[Checksums]:
        """Exchange these checksums with the ranks that trade experts with this one.

        It is called once, and returns those of every rank.
        """


class _Tripwire:
    """Compares samples of the weights with a first one, and keeps the result on the device."""

    def __init__(self, model: Model) -> None:
        parameters = model.steady_parameters()
        # Chosen at random, since a fixed stride could meet the same kind of tensor in each layer.
        self._chosen = random.Random(0).sample(parameters, min(_SAMPLED, len(parameters)))
        self._first = self._sample()
        self.has_tripped = self._first.new_zeros((), dtype=torch.bool)

    def test(self) -> None:
        try:
            differs = (self._sample() != self._first).any()
            self.has_tripped = self.has_tripped | differs
        except (RuntimeError, AttributeError):  # A weight has another size now, or is gone.
            self.has_tripped = torch.tensor(True)

    def _sample(self) -> torch.Tensor:
        return sample([find() for find in self._chosen])


class _Baseline(NamedTuple):
    """What a check compares the weights with."""

    checksums: Checksums
    experts: dict[str, set[int]]  # By weight: the checksums of the experts that may be in it.
    tripwire: _Tripwire


def _checksums_of(weight: Weight) -> list[int]:
    return checksums(weight.tensor, parts=weight.experts or 1)


def _first_baseline(model: Model) -> _Baseline:
    """The weights at start-up, with the experts of all ranks, since any of them can move here."""
    weights = model.weights()
    found = {name: _checksums_of(weight) for name, weight in weights.items()}
    own_experts = {name: found[name] for name, weight in weights.items() if weight.experts}
    experts = {name: set[int]() for name in own_experts}
    for theirs in model.from_all_ranks(own_experts):
        for name in theirs.keys() & experts:
            experts[name].update(theirs[name])
    return _Baseline(found, experts, _Tripwire(model))


class WeightWatch:
    """Checks a worker's weights. The model's thread makes it, and another thread calls `check`.

    A check reads all the weights on a stream of its own, and only one may run at a time. A check
    cannot see a change that was undone before it began, so the model's thread also takes a sample
    after each lull.
    """

    def __init__(self, model: Model, now: Callable[[], float]) -> None:
        self._model = model
        self._now = now
        self._compute, self._stream = streams_on(model.device)
        self._reading = threading.Lock()  # Held while the weights' memory is being read.
        self.is_paused = False
        self._hides_weights = model.hides_weights()
        began = now()
        self._baseline = _first_baseline(model)
        self._last = Weighing(changes=0, tensor="", is_complete=True, seconds=now() - began)

    def pause(self) -> None:
        """Stop checks before the weights are unmapped or rewritten, and wait for any under way."""
        self.is_paused = True
        with self._reading:
            pass

    def note_rewrite(self) -> None:
        """Note that vLLM has updated the weights, or discarded them in order to sleep.

        No check can compare weights that a kernel has packed in a form of its own. If the model has
        any, this therefore counts as a change. Call it while paused.
        """
        if self._hides_weights:
            changes = self._last.changes + 1
            self._last = self._last._replace(changes=changes, tensor="an update of packed weights")

    def resume(self) -> None:
        """Allow checks again. A step, or an update's end, has shown the weights to be in place."""
        self.is_paused = False

    def sample(self) -> None:
        """Sample some weights. Call it on the model's thread, once a step's kernels are queued."""
        self._baseline.tripwire.test()

    def check(self) -> Weighing:
        """Read all the weights, and report how many changes have been found so far."""
        if self.is_paused:
            return self._last._replace(is_complete=False)
        # The tensor is taken before the wait, so that the wait covers the kernels that compute it.
        has_tripped = self._baseline.tripwire.has_tripped
        self._compute.record().synchronize()  # A change may still be queued there.
        began = self._now()
        with self._reading, self._stream.current():
            is_complete = self._compare(bool(has_tripped))
            if is_complete:
                # Every check does the same work, so a slower one has only waited for its turn.
                quickest = min(self._last.seconds, self._now() - began)
                self._last = self._last._replace(seconds=quickest)
        return self._last._replace(is_complete=is_complete)

    def _compare(self, has_tripped: bool) -> bool:
        """Count a change if there is one, and take the new weights as the baseline.

        Returns False if the weights could not all be read while they were at rest.
        """
        found = self._read()
        if found is None:
            return False
        tensor = self._first_change(found)
        # An expert that is read while it is being moved looks new, but not twice in the same way.
        if tensor in self._baseline.experts and self._read() != found:
            return False
        if has_tripped and not tensor:
            tensor = "an earlier sample"
        if tensor:
            # The other ranks' new experts are not known, so the arrival of one is a further change.
            experts = {name: set(found.get(name, ())) for name in self._baseline.experts}
            self._baseline = _Baseline(found, experts, _Tripwire(self._model))
            self._stream.record().synchronize()
            self._last = self._last._replace(changes=self._last.changes + 1, tensor=tensor)
        return True

    def _read(self) -> Checksums | None:
        """The checksums of all the weights, or None if the watch is paused before the end."""
        # During an update, `weights` would return temporary tensors. If the update then ended, the
        # loop below would see no pause, and would take those tensors for the weights.
        if self.is_paused:
            return None
        found = {}
        for name, weight in self._model.weights().items():
            if self.is_paused:
                return None
            found[name] = _checksums_of(weight)
        return None if self.is_paused else found

    def _first_change(self, found: Checksums) -> str:
        """The name of a weight that differs from the baseline, or an empty string."""
        known, experts, _ = self._baseline
        for name in (*known, *found):
            if name in experts and name in found:
                if not experts[name].issuperset(found[name]):
                    return name
            elif found.get(name) != known.get(name):
                return name
        return ""
