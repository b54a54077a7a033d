"""The tiers without an engine."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ._config.settings import SetupError
    from ._store.api import TieredStore

__all__ = ["SetupError", "TieredStore"]


def __getattr__(name: str) -> Any:
    # On demand, so that a command or an actor that needs one module does not load them all.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from ._config import settings as _settings
    from ._store import api as _store

    return getattr(_store if name == "TieredStore" else _settings, name)
