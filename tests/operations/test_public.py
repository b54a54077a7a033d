"""What users can rely on. A name may be added here, but none may change or go after a release."""

import dataclasses
import inspect
import re
from pathlib import Path

import pytest
import typer

import kvtier.events
import kvtier.kv_connector
import kvtier.tiering
from kvtier.cli._app import app
from kvtier.tiering._contract.settings import setting_names
from kvtier.tiering._disk.spec import DiskSpec
from kvtier.tiering._ledger.retention import Retention
from kvtier.tiering._registry import TIERS, metric_series, parse_settings
from kvtier.tiering._scheduler.metrics import PREFIX
from kvtier.tiering._standalone import api as _store
from tests.operations.support import code_blocks, settings_in

ROOT = Path(__file__).parents[2]


def parameters(function):
    found = inspect.signature(function).parameters.values()
    return " ".join(
        "*" * (p.kind is p.KEYWORD_ONLY) + p.name + "?" * (p.default is not p.empty)
        for p in found
        if p.name != "self"
    )


def members(name, thing):
    if inspect.isfunction(thing):
        yield f"{name}({parameters(thing)})"
    elif not inspect.isclass(thing) or issubclass(thing, Exception):
        yield name
    else:
        fields = dataclasses.is_dataclass(thing) and [f.name for f in dataclasses.fields(thing)]
        fields = fields or getattr(thing, "_fields", getattr(thing, "__struct_fields__", ()))
        made_by_users = not fields and thing not in (_store.Held, _store.Appender)
        yield f"{name}({parameters(thing) if made_by_users else ' '.join(fields)})"
        for member, value in inspect.getmembers(thing):
            if not member.startswith("_") and inspect.isfunction(value):
                yield f"{name}.{member}({parameters(value)})"
            elif not member.startswith("_") and isinstance(value, property):
                yield f"{name}.{member}"


def commands(command, name):
    for child, each in getattr(command, "commands", {}).items():
        options = (option for parameter in each.params for option in parameter.opts)
        yield " ".join([name, child, *options])
        yield from commands(each, f"{name} {child}")


def surface():
    for package in (kvtier.events, kvtier.tiering, kvtier.kv_connector):
        for name in package.__all__:
            yield from members(f"{package.__name__}.{name}", getattr(package, name))
    for returned in (_store.Held, _store.Appender):
        yield from members(returned.__name__, returned)
    yield from (f"setting {name}" for name in setting_names(TIERS))
    yield from (f"request key {name}" for name in Retention.model_fields)
    for name, series in metric_series().items():
        yield " ".join([series.kind, PREFIX + name, series.label, *sorted(series.values)]).strip()
    yield from commands(typer.main.get_command(app), "kvtier")


def test_the_public_surface_is_the_one_on_record():
    assert sorted(surface()) == (ROOT / "tests/data/public.txt").read_text().splitlines()


def test_no_module_is_public_by_accident():
    packages = ("events", "tiering", "kv_connector", "cli")
    names = [path.name for package in packages for path in (ROOT / package).glob("[!_]*")]
    assert set(names) == {"py.typed"}


@pytest.mark.parametrize(
    "page", [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")], ids=lambda p: p.name
)
def test_links_in_the_docs_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_the_store_example_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (example,) = code_blocks("tiered-store.md", "python")
    exec(example, names := {})
    assert (names["v_out"] == names["v"][:, :96]).all()


def test_the_readmes_flag_is_valid():
    (command,) = [b for b in code_blocks("../README.md", "sh") if "vllm serve" in b]
    assert parse_settings(settings_in(command)).of(DiskSpec).writes_disk
