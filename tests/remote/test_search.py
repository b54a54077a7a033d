"""What a search of the bucket finds after its request has gone on is not used."""

from types import SimpleNamespace

import pytest

from kvtier.tiering._interfaces import PlaceInQueue
from kvtier.tiering._remote.search import Search

SPAN_BORN, CHECKPOINT_BORN = 200, 100


class Finder:
    """A bucket with one span, and an older checkpoint at every end."""

    known = SimpleNamespace(suspect=set())

    def oldest_allowed(self, stems):
        return 0

    def ask_one(self, stem, oldest):
        yield "span"
        return SPAN_BORN

    def count_spans(self, stems, least, *_):
        yield "more spans"
        return least

    def ask(self, stems, oldest):
        yield "checkpoint"
        return [CHECKPOINT_BORN] * len(stems)


@pytest.mark.parametrize(
    ("late", "found"),
    [
        ("span", (0, 0, 0)),
        ("more spans", (1, 0, SPAN_BORN)),
        ("checkpoint", (1, 0, SPAN_BORN)),
        (None, (1, 288, CHECKPOINT_BORN)),
    ],
)
def test_a_late_answer_changes_nothing(late, found):
    layout = SimpleNamespace(span=256, shape=SimpleNamespace(sparse=True, alignment=16))
    stems = SimpleNamespace(layout=layout, checkpoint=str)
    search = Search(stems, 0, "a stem", PlaceInQueue(), began=0.0, patience=1.0)
    for awaited in search.run(Finder(), reached=0, limit=300):
        search.is_over |= awaited == late
    assert (search.spans, search.checkpoint, search.born) == found
