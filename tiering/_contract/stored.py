"""`StoredData`: how `kvtier store` and `kvtier purge` reach a tier's data with no engine."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, ClassVar, NamedTuple

from .._board.board import Board
from .._runtime.runtime import Runtime


class Listed(NamedTuple):
    """One fingerprint's data in one tier."""

    fingerprint: str
    size: int  # In bytes.
    lines: list[str]  # For people.
    fields: dict[str, Any]  # For `--json`.
    comparison: Sequence[str] = ()  # Lines on how it differs from the first in the listing.


class Verified(NamedTuple):
    """What a check of some data's checksums found."""

    is_intact: bool  # False also if any of it could not be checked.
    line: str
    fields: dict[str, Any]


class Trimmed(NamedTuple):
    objects: int  # How many were removed.
    freed: int  # Their bytes.
    left: int  # The bytes that remain.
    advice: str | None  # A further line for the user.


class StoredData(ABC):
    """A tier's data at some addresses. Its methods block, and raise `ValueError` or `OSError`."""

    list_key: ClassVar[str]  # Where `store list --json` puts its entries.
    verify_key: ClassVar[str]  # Where `store verify --json` puts its entries.

    def __init_subclass__(cls) -> None:
        for declaration in ("list_key", "verify_key"):
            if not hasattr(cls, declaration):
                raise TypeError(f"{cls.__name__} does not declare its {declaration}")

    @property
    @abstractmethod
    def addresses(self) -> Sequence[str]:
        """The command's paths and URLs that belong to this tier, spelled as they were given."""

    def search_below(self, addresses: Sequence[str]) -> None:  # noqa: B027
        """Have `boards` also cover any stores in folders below these addresses.

        Commands pass the addresses that the user typed, and not those that engines reported.
        """

    def watched(self, advance: Callable[[int], None]) -> AbstractContextManager[None]:
        """Within this context, a tier whose work can take long counts objects with `advance`."""
        return nullcontext()

    @abstractmethod
    def sizes(self) -> dict[str, int]:
        """For each fingerprint that is there, the bytes that `verify` would read."""

    @abstractmethod
    def listing(self) -> list[Listed]:
        """Each fingerprint's data, the last written first."""

    @abstractmethod
    def verify(self, fingerprint: str, advance: Callable[[int], None]) -> Iterator[Verified]:
        """Check every checksum, and change nothing. `advance` is told of the bytes read."""

    @abstractmethod
    def require_removable(self, fingerprint: str) -> None:
        """Raise `ValueError` if a running engine, or anything else, forbids `remove`."""

    @abstractmethod
    def remove(self, fingerprint: str) -> None:
        """Delete a fingerprint's data."""

    @abstractmethod
    def trim(self, size: int | None) -> Trimmed | None:
        """Remove the least wanted data until the rest fits the stored size limit, or `size`.

        Gives None if only running engines can keep the data within its size.
        """

    @abstractmethod
    def require_data(self, address: str) -> None:
        """Raise `ValueError` if this one of `addresses` is found to have no kvtier data."""

    @abstractmethod
    def boards(self, runtime: Runtime) -> list[Board]:
        """The boards of the places at these addresses, which carry purges and limits on age."""
