"""Prints each of vLLM's names that the project imports and that the installed release lacks.

It reads the source, so it also finds imports inside functions that only a GPU reaches. It is a
program, as some of those imports change torch for the whole process.
"""

import ast
import inspect
import re
import sys
from pathlib import Path
from pkgutil import resolve_name

from kvtier.kv_connector._version import SUPPORTED

from .support import ROOT

_FOLDERS = "kv_connector", "tiering", "cli", "examples", "tests/gpu"
_ON_THE_NEWEST = "benchmarks", "tests/rig"
_FOR_ALL_RELEASES = ROOT / "tests/rig/releases.py"  # It uses names that only the older ones have.


def imports_in(tree):
    """Each import's dotted name, the name that it binds, and its line."""
    for node in ast.walk(tree):
        match node:
            case ast.Import(names=aliases):
                yield from ((alias.name, alias.asname, node.lineno) for alias in aliases)
            case ast.ImportFrom(module=module, names=aliases, level=0):
                for alias in aliases:
                    yield f"{module}.{alias.name}", alias.asname or alias.name, node.lineno
            case ast.Call(func=ast.Attribute(attr="import_module"), args=[ast.Constant(name)]):
                yield name, None, node.lineno


def names_in(tree):
    """Each of vLLM's names that is imported, or is read from an imported module, with its line."""
    modules = {}
    for name, bound, line in imports_in(tree):
        if name.partition(".")[0] == "vllm":
            yield name, line
            if inspect.ismodule(find(name)):
                modules[bound] = name
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(value=ast.Name(id=owner), ctx=ast.Load()) if owner in modules:
                yield f"{modules[owner]}.{node.attr}", node.lineno


_MISSING = object()


def find(name):
    try:
        return resolve_name(name)
    except (ImportError, AttributeError):
        return _MISSING


def is_in_the_source(name):
    """A module that needs a GPU's libraries cannot be imported here, so its text has to do."""
    *module, last = name.split(".")
    file = Path(find("vllm").__file__).parents[1].joinpath(*module).with_suffix(".py")
    if find(".".join(module)) is not _MISSING or not file.exists():
        return False
    return bool(re.search(rf"^(class |def )?{last}\b", file.read_text(), re.MULTILINE))


def main(release):
    """`release` is the one whose adapter is in use."""
    folders = _FOLDERS + _ON_THE_NEWEST if release == SUPPORTED[-1] else _FOLDERS
    adapter = f"v{release.replace('.', '_')}"
    for file in (file for folder in folders for file in sorted((ROOT / folder).rglob("*.py"))):
        if file == _FOR_ALL_RELEASES or (file.stem.startswith("v0_") and file.stem != adapter):
            continue
        for name, line in names_in(ast.parse(file.read_text())):
            if find(name) is _MISSING and not is_in_the_source(name):
                print(f"broken: {file.relative_to(ROOT)}:{line} needs {name}, which is gone")


if __name__ == "__main__":
    main(*sys.argv[1:])
