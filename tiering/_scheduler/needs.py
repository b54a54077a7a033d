"""Which of the ledger's blocks a request in the queue is going to use."""

from .._interfaces import Query
from .._ledger.awaited import Needs
from .._ledger.ledger import Ledger
from .._ledger.table import ANY_TIER
from .lookup import new_query
from .memory_sources import held_in
from .request import RequestState


def needs_of(ledger: Ledger, request: RequestState, limit: int) -> Needs:
    """The rows for a hit of up to `limit` tokens.

    With full attention, that is every known row: a running request may yet compute one that no tier
    has. Window and recurrent groups need only the few blocks at the end of the longest hit.
    """
    shape = ledger.shape
    if request.is_erased or limit < shape.step:
        return Needs((), None)
    dense = shape.dense_groups[0]
    query = new_query(ledger, request.prompt, 0, limit)
    next_key = ledger.next_unknown_key(request.prompt, dense, len(query.rows[dense]))
    rows = []
    for group, known in zip(shape.groups, query.rows, strict=False):
        if group.kind == "full":
            rows += known
    if shape.sparse or shape.match_unit:
        rows = list(dict.fromkeys(filter(None, rows + _rows_at_the_end(ledger, query))))
    return Needs(rows, next_key)


def _rows_at_the_end(ledger: Ledger, query: Query) -> list[int]:
    """What the longest hit needs besides whole blocks of full attention. Some rows may be 0."""
    held = held_in(query, ledger, ANY_TIER)
    end = query.reach(held, 0)
    if not end:
        return []
    rows = []
    for number, group in enumerate(query.shape.groups):
        if group.kind != "full":
            needed = query.needed(number, 0, end)
            rows += query.rows[number][needed.start : needed.stop]
        _, tail = query.serving(held, number, end)
        if tail:
            rows.append(tail.row)
    return rows
