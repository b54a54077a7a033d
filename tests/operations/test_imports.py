"""What is imported decides how fast things start, and does not depend on the machine's load."""

import ast
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from .support import Metrics, Writer, serving

COMMAND = "from kvtier.cli._app import app; app(sys.argv[1:], standalone_mode=False)"
# vLLM has these loaded already. Only the two modules that it hooks are stood in for.
PLUGIN = """
from importlib.metadata import entry_points
from unittest.mock import MagicMock
points = [p for p in entry_points(group="vllm.general_plugins") if p.name == "kvtier"]
points += entry_points(group="vllm.platform_plugins", name="kvtier_cpu_host")
sys.modules["vllm.distributed.kv_transfer.kv_connector.factory"] = MagicMock()
sys.modules["vllm.v1.worker.worker_base"] = MagicMock(WorkerBase=type("WorkerBase", (), {}))
before = set(sys.modules)
assert [point.load()() for point in points] == [None, None]
"""


def imported(code, *arguments):
    script = f"import sys\nbefore = set()\n{code}\nprint('\\n', *set(sys.modules) - before)"
    env = {name: value for name, value in os.environ.items() if name != "KVTIER_CPU_HOST"}
    command = [sys.executable, "-P", "-c", script, *map(str, arguments)]
    return set(subprocess.check_output(command, env=env, text=True).splitlines()[-1].split())


def test_an_unused_plugin_imports_next_to_nothing():
    ours = {"kvtier.kv_connector", "kvtier.kv_connector._plugin", "kvtier.kv_connector._flag"}
    ours |= {"kvtier.cli", "kvtier.cli._plugin", "kvtier.cli._cpu_host"}
    assert imported(PLUGIN) - {"kvtier"} == ours


@pytest.mark.parametrize("name", ["check", "verify", "top"])
def test_a_command_loads_no_engine(tmp_path, monkeypatch, name):
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    Writer(tmp_path).close()
    settings = {"host_size": "1MiB", "disk_path": str(tmp_path), "disk_size": "1MiB"}
    with serving(Metrics()) as url:
        words = {
            "check": ["check", json.dumps(settings)],
            "verify": ["store", "verify", tmp_path],
            "top": ["top", url, "--interval", 0.05],
        }
        assert not imported(COMMAND, *words[name]) & {"vllm", "torch", "ray"}


def test_the_connector_imports_few_modules_of_tiering():
    sources = (Path(__file__).parents[2] / "kv_connector").rglob("*.py")
    nodes = (node for source in sources for node in ast.walk(ast.parse(source.read_text())))
    modules = {node.module or "" for node in nodes if isinstance(node, ast.ImportFrom)}
    ours = sorted(module for module in modules if module.startswith(("tiering", "kvtier.tiering")))
    assert 1 <= len(ours) <= 8, ours


@pytest.mark.every_release
def test_every_system_call_that_is_used_is_in_this_build_of_python():
    """Builds for old systems, such as conda-forge's, leave some out. CI runs this on one."""
    modules = {"errno", "fcntl", "mmap", "os", "resource", "select", "signal", "socket", "time"}
    folders = (
        Path(__file__).parents[2] / name for name in ("events", "tiering", "kv_connector", "cli")
    )
    sources = (source for folder in folders for source in folder.rglob("*.py"))
    used = set()
    for source in sources:
        nodes = list(ast.walk(ast.parse(source.read_text())))
        imports = (node for node in nodes if isinstance(node, ast.Import))
        here = modules.intersection(alias.name for node in imports for alias in node.names)
        attributes = (node for node in nodes if isinstance(node, ast.Attribute))
        used |= {(ast.unparse(n.value), n.attr) for n in attributes if ast.unparse(n.value) in here}
    assert ("os", "preadv") in used
    assert [use for use in used if not hasattr(__import__(use[0]), use[1])] == []
