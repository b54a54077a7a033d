"""Ways to put a bug into the product for the length of a test. None depends on its source text."""

import functools
from typing import get_args

from kvtier.tiering._worker import fences

FENCES = get_args(fences.Fence)


def remove_fence(monkeypatch, name):
    assert name in FENCES
    monkeypatch.setattr(fences, "keep", lambda fence, wait, *args: fence != name and wait(*args))


def wrap(monkeypatch, owner, name, bug):
    """`bug` is called in the function's place, with the function and then its arguments."""
    function = getattr(owner, name)
    planted = functools.wraps(function)(lambda *args, **named: bug(function, *args, **named))
    monkeypatch.setattr(owner, name, planted)
