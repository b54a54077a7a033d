"""The tiers without an engine."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ._settings import SetupError
    from ._store import TieredStore

__all__ = ["SetupError", "TieredStore"]


def __getattr__(name: str) -> Any:
    # On demand, so that a command or an actor that needs one module does not load them all.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from . import _settings, _store

    return getattr(_store if name == "TieredStore" else _settings, name)
