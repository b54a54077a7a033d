"""Puts a bug into the product's source for the length of a test."""

import ast
import importlib
import inspect
import re

FENCE = re.compile(r"^( *)\S.*# fence: (.*)$", re.MULTILINE)


def plant(monkeypatch, module, old, new):
    """Replace text that occurs once in a module. Only the function around it is swapped."""
    module = importlib.import_module(f"kvtier.{module}")
    source = inspect.getsource(module)
    assert source.count(old) == 1, f"{old!r} occurs {source.count(old)} times in {module.__name__}"
    line = source.count("\n", 0, source.index(old)) + 1
    owner, node = module, _around(ast.parse(source.replace(old, new)), line)
    if isinstance(node, ast.ClassDef):
        owner, node = getattr(module, node.name), _around(node, line)
    made = {}
    exec(compile(ast.Module([node], []), module.__file__, "exec"), vars(module), made)
    # By its code, so that those who imported the function by name get the bug too.
    monkeypatch.setattr(getattr(owner, node.name), "__code__", made[node.name].__code__)


def fences():
    """Each fence's name, with the module, the line and the replacement that remove it."""
    return {
        match[2]: (module, match[0], f"{match[1]}pass")
        for module in ("tiering._worker.stores", "tiering._worker.loader")
        for match in FENCE.finditer(inspect.getsource(importlib.import_module(f"kvtier.{module}")))
    }


def _around(parent, line):
    return next(node for node in parent.body if node.lineno <= line <= node.end_lineno)
