"""What the pool needs of the processes that send and fetch blocks. `_ray` provides them."""

from abc import ABC, abstractmethod
from typing import NamedTuple

from .._runtime.rpc import Connection
from .._runtime.waiting import Task
from .._scheduler.tier import TierParts

ACTOR_SECONDS = 10.0
"""An actor that takes longer over one call is taken for frozen, and killed."""


class ActorSet(NamedTuple):
    driver: Connection  # Calls to the actors and to the directory go through it.
    names: dict[int, str]  # The name of each leading rank's actor.


class Actors(ABC):
    """Keeps up one actor for each *leading* rank.

    Of the ranks on a machine that have identical KV, only the leading one stores it.
    """

    @abstractmethod
    def start(self, parts: TierParts) -> None:
        """Start the actors, unless another tier has."""

    @abstractmethod
    def actor_set(self) -> ActorSet | None:
        """The present actors, or None unless every one is up."""

    @abstractmethod
    def until_all_up(self) -> Task[ActorSet]:
        """Wait until every actor is up, and give them."""
