"""Notices that a worker's weights have changed, however that was done."""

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
    experts: int = 0  # If set, it has this many experts, which may move between slots and ranks.


Checksums = dict[str, list[int]]


class Model(Protocol):
    """A worker's weights as they are now."""

    device: torch.device

    def weights(self) -> Mapping[str, Weight]: ...

    def steady_parameters(self) -> list[Callable[[], torch.Tensor]]:
        """What finds each parameter that stays in its place on the device."""

    def hides_weights(self) -> bool:
        """Whether it has others too, which cannot be read."""

    def from_all_ranks(self, experts: Checksums) -> Iterable[Checksums]:
        """What each rank that trades experts with this one gives. It is called once."""


class _Tripwire:
    """Compares samples of the weights with a first one, and keeps the result on the device."""

    def __init__(self, model: Model) -> None:
        parameters = model.steady_parameters()
        # They are drawn, since a fixed stride could meet the same kind of tensor in each layer.
        self._chosen = random.Random(0).sample(parameters, min(_SAMPLED, len(parameters)))
        self._first = self._sample()
        self.has_tripped = self._first.new_zeros((), dtype=torch.bool)

    def test(self) -> None:
        try:
            self.has_tripped = self.has_tripped | (self._sample() != self._first).any()
        except (RuntimeError, AttributeError):  # A weight has another size now, or is gone.
            self.has_tripped = torch.tensor(True)

    def _sample(self) -> torch.Tensor:
        return sample([find() for find in self._chosen])


class _Baseline(NamedTuple):
    checksums: Checksums
    experts: dict[str, set[int]]  # By weight: every expert that any rank had in it.
    tripwire: _Tripwire


class WeightWatch:
    """The model's thread makes it. One other thread calls `check`.

    A check reads all the weights on a stream of its own. It cannot see a change that was undone
    before it began, so the model's thread also samples some tensors after a lull between steps.
    """

    def __init__(self, model: Model, now: Callable[[], float]) -> None:
        self._model = model
        self._now = now
        self._compute, self._stream = streams_on(model.device)
        self._reading = threading.Lock()  # It is held while the weights' memory is being read.
        self.is_paused = False
        self._hides_weights = model.hides_weights()
        self._last = Weighing(changes=0, tensor="", is_complete=True, seconds=0.0)
        weights = model.weights()
        found = {name: checksums(w.tensor, w.experts or 1) for name, w in weights.items()}
        own = {name: found[name] for name, weight in weights.items() if weight.experts}
        experts = {name: set[int]() for name in own}
        for theirs in model.from_all_ranks(own):
            for name in theirs.keys() & experts:
                experts[name].update(theirs[name])
        self._baseline = _Baseline(found, experts, _Tripwire(model))

    def pause(self) -> None:
        """The weights are about to be unmapped or rewritten. No check reads them after this."""
        self.is_paused = True
        with self._reading:
            pass

    def note_rewrite(self) -> None:
        """Call it while paused. Weights that cannot be read must be taken to have changed."""
        if self._hides_weights:
            changes = self._last.changes + 1
            self._last = self._last._replace(changes=changes, tensor="an update of packed weights")

    def resume(self) -> None:
        """A step, or the end of an update, has shown that the weights are in place."""
        self.is_paused = False

    def sample(self) -> None:
        """Call it on the model's thread, once a step's kernels have been launched."""
        self._baseline.tripwire.test()

    def check(self) -> Weighing:
        if self.is_paused:
            return self._last._replace(is_complete=False)
        has_tripped = self._baseline.tripwire.has_tripped
        self._compute.record().synchronize()  # A change may still be queued there.
        began = self._now()
        with self._reading, self._stream.current():
            is_complete = self._compare(bool(has_tripped))
        return self._last._replace(is_complete=is_complete, seconds=self._now() - began)

    def _compare(self, has_tripped: bool) -> bool:
        """False if it could not read all the weights at rest."""
        if (found := self._read()) is None:
            return False
        tensor = self._first_change(found)
        # An expert that is read while it is being moved looks new, but not twice in the same way.
        if tensor in self._baseline.experts and self._read() != found:
            return False
        if has_tripped and not tensor:
            tensor = "an earlier sample"
        if tensor:
            experts = {name: set(found.get(name, ())) for name in self._baseline.experts}
            self._baseline = _Baseline(found, experts, _Tripwire(self._model))
            self._stream.record().synchronize()
            self._last = self._last._replace(changes=self._last.changes + 1, tensor=tensor)
        return True

    def _read(self) -> Checksums | None:
        # A listing made during an update would name its temporary tensors, even after it has ended.
        if self.is_paused:
            return None
        found = {}
        for name, weight in self._model.weights().items():
            if self.is_paused:
                return None
            found[name] = checksums(weight.tensor, weight.experts or 1)
        return None if self.is_paused else found

    def _first_change(self, found: Checksums) -> str:
        """The name of a weight that differs, or nothing."""
        known, experts, _ = self._baseline
        for name in (*known, *found):
            if name in experts and name in found:
                if not experts[name].issuperset(found[name]):
                    return name
            elif found.get(name) != known.get(name):
                return name
        return ""
