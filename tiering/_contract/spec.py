"""`TierSpec`: all that a tier declares before an engine runs, and the way to its other parts."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple

from pydantic import BaseModel, ConfigDict

from .._config.budget import Staging
from .._config.settings import CommonSettings
from .._ledger.shape import Shape
from .._scheduler.metrics import TierMetrics
from .._scheduler.tier import Tier
from .._worker.worker import WorkerParts
from .stored import StoredData


class Finding(NamedTuple):
    """One line of `kvtier check`, for something that does not stop start-up."""

    level: Literal["ok", "warning"]
    message: str


class RayUse(NamedTuple):
    """What a tier wants of kvtier's Ray actors."""

    setting: str  # The setting that asks for them, with its value, for messages.
    flushes: bool  # They write the tier's blocks.
    needs_cluster: bool  # A private Ray would not do, as other engines must be in the same one.
    without: str  # What happens while there is no Ray, such as "threads would flush".
    instead: str | None  # How to do without Ray, such as "set flush to thread".


class Assembly(NamedTuple):
    """What a tier is built from."""

    settings: CommonSettings
    shape: Shape
    built: Sequence[object]  # Any supervisor of Ray actors, and the faster tiers.


class TierSpec(BaseModel, ABC):
    """A tier's settings are the fields of its subclass, and each has a default.

    Nothing that a user relies on has a default here. A subclass that leaves one out cannot be
    defined, or cannot be made.
    """

    model_config = ConfigDict(extra="forbid", frozen=True)

    name: ClassVar[str]  # Its label in the metrics, and its subject in `kvtier check`.
    title: ClassVar[str]  # As messages call it, such as "the bucket".
    switch: ClassVar[str]  # The setting that turns it on.
    metrics: ClassVar[TierMetrics]
    # The member of vLLM's `CacheHitSource` under which vLLM's own metrics count its hits.
    vllm_source: ClassVar[str] = "EXTERNAL_UNSPECIFIED"
    # Whether it wants a key unless `allow_unencrypted` has its name.
    is_encrypted: ClassVar[bool] = False

    @classmethod
    def __pydantic_init_subclass__(cls, **options: Any) -> None:
        for declaration in ("name", "title", "switch", "metrics"):
            if not hasattr(cls, declaration):
                raise TypeError(f"{cls.__name__} does not declare its {declaration}")
        if cls.switch not in cls.model_fields:
            raise TypeError(f"{cls.__name__} has no setting {cls.switch}, which is its switch")

    @property
    def is_on(self) -> bool:
        return bool(getattr(self, self.switch))

    @property
    @abstractmethod
    def is_lasting(self) -> bool:
        """Whether its blocks can reach another engine or another run.

        If they can, the weights are identified and checked, and the tier must file its blocks
        under the engine's fingerprint.
        """

    @property
    def feeds_other_machines(self) -> bool:
        """Whether it offers blocks to engines that will share only the start of a prompt."""
        return False

    @property
    def ray_use(self) -> RayUse | None:
        return None

    def refusal_for_scripts(self) -> str | None:
        """Why a `TieredStore` cannot have this tier, if it cannot."""
        return None

    @abstractmethod
    def conflict(self, common: CommonSettings) -> str | None:
        """What is wrong with its settings together, and how to mend it. It is also asked if off."""

    @abstractmethod
    def staging(self, shape: Shape) -> Staging | None:
        """The host memory that its loads pass through, or None if it serves none."""

    @abstractmethod
    def capacity(
        self, shape: Shape, slot_sizes: Sequence[int], common: CommonSettings, host_slots: int
    ) -> int | None:
        """How many blocks it can store, or None if it stores none.

        `slot_sizes` has a block's bytes on each rank. Raises `SetupError` if it is too small.
        """

    @abstractmethod
    def check_machine(self, engines: int) -> Iterator[Finding]:
        """Try what start-up needs, for so many engines. Raises `SetupError` or `OSError`."""

    @abstractmethod
    def build(self, assembly: Assembly) -> Tier | None:
        """Make its half in the scheduler's process. None if it needs Ray, which is missing."""

    @staticmethod
    @abstractmethod
    def attach(worker: WorkerParts) -> object:
        """Make its half in a worker, which does nothing until the scheduler's half calls it."""

    @staticmethod
    @abstractmethod
    def stored_at(addresses: Sequence[str], key_files: Sequence[Path]) -> StoredData | None:
        """Its data at those of a command's paths and URLs that are its own, with no engine.

        None says that it stores nothing at any of them. Raises `ValueError` or `OSError`.
        """

    @staticmethod
    @abstractmethod
    def trial_settings(folder: Path, size: int) -> dict[str, Any]:
        """Settings that turn it on with room for `size` bytes, and keep its data in the folder.

        The conformance tests run every registered tier with these. They look for KV in the files,
        so it must not be encrypted, and they give the commands the switch's value as the address.
        """
