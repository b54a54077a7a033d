"""The tiers without an engine."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ._config.settings import SetupError
    from ._standalone.api import TieredStore

__all__ = ["SetupError", "TieredStore"]


def __getattr__(name: str) -> Any:
    # On demand, so that a command or an actor that needs one module does not load them all.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from ._config import settings
    from ._standalone import api

    return getattr(api if name == "TieredStore" else settings, name)
