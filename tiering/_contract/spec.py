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
    """What a tier needs from kvtier's Ray actors."""

    setting: str  # The setting that asks for the actors, with its value, for messages.
    flushes: bool  # Whether the actors write the tier's blocks.
    needs_cluster: bool  # Whether engines must share a Ray cluster, so a private Ray will not do.
    without: str  # What happens while there is no Ray, such as "threads would flush".
    instead: str | None  # How to do without Ray, such as "set flush to thread".


class Assembly(NamedTuple):
    """What a tier is built from."""

    settings: CommonSettings
    shape: Shape
    # What exists already: the supervisor of Ray actors, if there is one, and the faster tiers. A
    # tier picks out the ones that it depends on by their types.
    built: Sequence[object]


class TierSpec(BaseModel, ABC):
    """The base class in which a tier declares its settings, metrics, checks and stored data.

    A tier's settings are the fields of its subclass, and each has a default. Whatever users rely on
    is abstract or required here, so a subclass that forgets it fails when it is defined or
    instantiated.
    """

    model_config = ConfigDict(extra="forbid", frozen=True)

    name: ClassVar[str]  # The tier's label in the metrics and in `kvtier check`.
    title: ClassVar[str]  # What messages call the tier, such as "the bucket".
    switch: ClassVar[str]  # The setting that turns the tier on.
    metrics: ClassVar[TierMetrics]
    # The member of vLLM's `CacheHitSource` under which vLLM's own metrics count the tier's hits.
    vllm_source: ClassVar[str] = "EXTERNAL_UNSPECIFIED"
    # Whether the tier encrypts its data, and so requires an encryption key unless the setting
    # `allow_unencrypted` lists the tier's name.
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
        """Whether the tier's blocks can reach another engine, or this one after a restart.

        If they can, the weights are identified and checked, and the tier must file its blocks under
        the engine's fingerprint.
        """

    @property
    def feeds_other_machines(self) -> bool:
        """Whether other machines load whole blocks from the tier, and so cannot use a tail.

        A recurrent model then also keeps its state at the last whole block of each prompt.
        """
        return False

    @property
    def ray_use(self) -> RayUse | None:
        return None

    def refusal_for_scripts(self) -> str | None:
        """Why a `TieredStore` cannot have this tier, if it cannot."""
        return None

    @abstractmethod
    def conflict(self, common: CommonSettings) -> str | None:
        """What is wrong with this combination of settings and how to mend it, or None.

        This is also called for a tier that is off, which can then refuse settings that would have
        no effect.
        """

    @abstractmethod
    def staging(self, shape: Shape) -> Staging | None:
        """The host memory that the tier's loads pass through, or None if it serves no loads."""

    @abstractmethod
    def capacity(
        self, shape: Shape, slot_sizes: Sequence[int], common: CommonSettings, host_slots: int
    ) -> int | None:
        """How many blocks the tier can store, or None if it stores none.

        `slot_sizes` has a block's bytes on each rank. Raises `SetupError` if the tier is too small.
        """

    @abstractmethod
    def check_machine(self, engines: int) -> Iterator[Finding]:
        """Test whether this machine can give the tier what it needs for `engines` engines.

        Raises `SetupError` or `OSError` for a problem that would stop start-up.
        """

    @abstractmethod
    def build(self, assembly: Assembly) -> Tier | None:
        """Make the tier's half in the scheduler's process.

        Returns None if the tier cannot work without Ray, and Ray is missing.
        """

    @staticmethod
    @abstractmethod
    def attach(worker: WorkerParts) -> object:
        """Make the tier's half in a worker, which idles until the scheduler's half calls it."""

    @staticmethod
    @abstractmethod
    def stored_at(addresses: Sequence[str], key_files: Sequence[Path]) -> StoredData | None:
        """Open the tier's stored data for a command that runs with no engine.

        `addresses` has all of the command's paths and URLs, and the tier picks out its own. Returns
        None if the tier stores nothing at any of them. Raises `ValueError` or `OSError`.
        """

    @staticmethod
    @abstractmethod
    def trial_settings(folder: Path, size: int) -> dict[str, Any]:
        """Settings that turn the tier on with room for `size` bytes, and keep its data in `folder`.

        The conformance tests run every registered tier with these settings. The tests look for KV
        in the files, so the data must not be encrypted. They pass the value of the `switch` setting
        to the commands as the tier's address.
        """
