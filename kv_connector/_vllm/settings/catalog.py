"""All classed fields, by the name of the config class that has them."""

from collections.abc import Mapping

from . import cache, drafting, execution, model, serving
from .entries import Entries

FIELDS: Mapping[str, Entries] = {
    **model.FIELDS,
    **cache.FIELDS,
    **execution.FIELDS,
    **drafting.FIELDS,
    **serving.FIELDS,
}


def entries_of(kind: type) -> Entries:
    """The entries for a config class and its bases, since a platform can subclass a config."""
    return [entry for base in kind.__mro__ for entry in FIELDS.get(base.__name__, ())]


def names_in(entries: Entries) -> set[str]:
    return {name for entry in entries for name in entry.names}
