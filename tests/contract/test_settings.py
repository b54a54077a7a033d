"""Every setting of the installed vLLM is classed by its effect on KV.

To mend a failure, read what the setting does and list it in `kv_connector/_vllm/settings`.
"""

import dataclasses
import re
import typing
from collections import Counter
from pathlib import Path

import pytest
import vllm
from vllm import envs
from vllm.config import VllmConfig

from kvtier.kv_connector._vllm.settings.catalog import FIELDS, entries_of, names_in
from kvtier.kv_connector._vllm.settings.entries import Covered, Nested, Recorded
from kvtier.kv_connector._vllm.settings.variables import UNLISTED_VARIABLES, VARIABLES

pytestmark = pytest.mark.every_release

QUOTED_VARIABLE = re.compile(rb"""["'](VLLM_[A-Z0-9_]*[A-Z0-9])["']""")
# One is the name of a backend, and the other names a buffer in shared memory.
NOT_VARIABLES = {"VLLM_CUTLASS", "VLLM_OBJECT_STORAGE_SHM_BUFFER"}


def configs_in(annotation):
    if isinstance(annotation, type) and dataclasses.is_dataclass(annotation):
        yield annotation
    for argument in typing.get_args(annotation):
        yield from configs_in(argument)


def config_classes():
    found = [VllmConfig]
    for kind in found:
        for field in dataclasses.fields(kind):
            found += [inner for inner in configs_in(field.type) if inner not in found]
    return found


def field_names(kind):
    return {field.name for field in dataclasses.fields(kind)}


def names_of_class(entries, wanted):
    return names_in([entry for entry in entries if isinstance(entry, wanted)])


def misplaced(what, entries, present):
    """A line for each recorded setting that is not in the releases that its entry says."""
    for entry in entries:
        if not isinstance(entry, Recorded):
            continue
        if entry.is_in_release and entry.name not in present:
            yield f"recorded {what}{entry.name} is gone"
        if not entry.is_in_release and entry.name in present:
            yield f"recorded {what}{entry.name} is declared absent, but is there"


def test_every_config_field_is_classed():
    problems = [
        f"new config field {kind.__name__}.{name} is not classed"
        for kind in config_classes()
        for name in sorted(field_names(kind) - names_in(entries_of(kind)))
    ]
    assert not problems, "\n".join(problems)


def test_every_variable_is_classed():
    names = set(envs.environment_variables)
    for file in Path(vllm.__file__).parent.rglob("*.py"):
        names.update(name.decode() for name in QUOTED_VARIABLE.findall(file.read_bytes()))
    names -= names_in([*VARIABLES, *UNLISTED_VARIABLES]) | NOT_VARIABLES
    problems = [f"new variable {name} is not classed" for name in sorted(names)]
    assert not problems, "\n".join(problems)


def test_every_recorded_setting_is_there_unless_it_is_declared_absent():
    present = {kind.__name__: field_names(kind) for kind in config_classes()}
    problems = list(misplaced("variable ", VARIABLES, envs.environment_variables))
    for kind, entries in FIELDS.items():
        problems += misplaced(f"config field {kind}.", entries, present.get(kind, ()))
    assert not problems, "\n".join(problems)


def test_a_field_that_holds_a_config_is_looked_into_or_covered_whole():
    """Otherwise a new field of the inner config would go unseen at run time."""
    problems = [
        f"config field {kind.__name__}.{field.name} holds a config, but is not classed as nested"
        for kind in config_classes()
        for field in dataclasses.fields(kind)
        if field.name in names_in(entries_of(kind))
        and field.name not in names_of_class(entries_of(kind), Nested | Covered | Recorded)
        and any(map(field_names, configs_in(field.type)))
    ]
    assert not problems, "\n".join(problems)


def test_no_setting_is_classed_twice():
    problems = []
    for kind, entries in {**FIELDS, "the variables": [*VARIABLES, *UNLISTED_VARIABLES]}.items():
        counts = Counter(name for entry in entries for name in entry.names)
        problems += [f"{name} is classed twice in {kind}" for name in counts if counts[name] > 1]
    assert not problems, "\n".join(problems)
