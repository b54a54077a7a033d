"""Knowledge that the import rules cannot see stays where it belongs."""

import ast
from pathlib import Path

import pytest

from kvtier.tiering._registry import TIERS

ROOT = Path(__file__).parents[2]
SOURCE = [p for top in ("tiering", "kv_connector", "cli") for p in (ROOT / top).rglob("*.py")]
NAMES_NO_TIER = (
    "tiering/_scheduler",
    "tiering/_standalone",
    "tiering/_build.py",
    "cli/_check",
    "cli/_drain.py",
    "cli/_engines.py",
    "cli/_purge.py",
    "cli/_purging.py",
    "cli/_store.py",
)


def nodes(path):
    return ast.walk(ast.parse(path.read_text()))


def test_only_the_ledger_touches_reference_counts_and_tier_bits():
    def is_private(node):
        if not isinstance(node, ast.Attribute):
            return False
        is_of_states = ast.unparse(node.value).endswith("states")
        return node.attr == "ref_count" or (node.attr == "tiers" and is_of_states)

    touching = {path.parent.name for path in SOURCE if any(map(is_private, nodes(path)))}
    assert touching == {"_ledger"}


@pytest.mark.parametrize("place", NAMES_NO_TIER)
def test_the_manager_and_the_commands_name_no_tier(place):
    folders = {kind.__module__.split(".")[2] for kind in TIERS}
    settings = {name for kind in TIERS for name in kind.model_fields if "_" in name}
    paths = [path for path in SOURCE if path.is_relative_to(ROOT / place)]
    assert paths
    for path in paths:
        modules = [node.module or "" for node in nodes(path) if isinstance(node, ast.ImportFrom)]
        assert not folders & {part for module in modules for part in module.split(".")}, path
        assert not [name for name in settings if name in path.read_text()], path
