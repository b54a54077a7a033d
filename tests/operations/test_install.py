"""Installing as users do: from a wheel or a git URL, with pip or uv, away from the checkout."""

import json
import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from kvtier.events._publisher import Publisher
from tests.events.support import ToyCache

from .support import ROOT

pytestmark = pytest.mark.slow

UV = shutil.which("uv", path=f"{Path(sys.executable).parent}:{os.environ['PATH']}")
SUBSCRIBER = """
import importlib.util, sys
from kvtier import events
assert events.__file__.startswith(sys.prefix)
assert not any(map(importlib.util.find_spec, ("vllm", "torch", "ray")))
with events.Subscriber(sys.argv[1]) as subscriber:
    print(next(m.event.block_hashes for m in subscriber if isinstance(m.event, events.Stored)))
"""


def run(*command, cwd="/", stderr=subprocess.PIPE):
    if None in command:
        pytest.skip("uv is not installed")
    env = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}
    done = subprocess.run(
        list(map(str, command)), cwd=cwd, env=env, stdout=subprocess.PIPE, stderr=stderr, text=True
    )
    assert done.returncode == 0, f"{done.stdout}{done.stderr}"
    return done.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as a repository of its own, so that builds leave nothing in the checkout."""
    copy = tmp_path_factory.mktemp("source")
    listed = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    for name in listed.split("\0"):
        if (ROOT / name).is_file():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, copy / name)
    author = "-c", "user.name=test", "-c", "user.email=test@localhost"
    for words in (["init"], ["add", "."], [*author, "commit", "--no-gpg-sign", "-m", "Copy"]):
        run("git", *words, cwd=copy)
    return copy


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    run(UV, "build", "--wheel", "--python", sys.executable, "--out-dir", folder, repository)
    return next(folder.glob("*.whl"))


@pytest.fixture
def install(request, tmp_path):
    """Installs into an empty environment, and gives its folder of programs."""

    def install(tool, source, extras=""):
        path = request.getfixturevalue(source)
        # The pip that comes with Python 3.11 refuses a git URL that has no host.
        url = path.as_uri()
        url = url.replace("file://", "git+file://localhost") if path.is_dir() else url
        wanted = f"kvtier{extras} @ {url}"
        run(sys.executable, "-m", "venv", "--without-pip", tmp_path / "env")
        python = tmp_path / "env" / "bin" / "python"
        if tool == "uv":
            run(UV, "pip", "install", "--python", python, wanted)
        else:
            run(sys.executable, "-m", "pip", "--python", python, "install", "--no-compile", wanted)
        return python.parent

    yield install
    shutil.rmtree(tmp_path / "env", ignore_errors=True)


def test_the_wheel_holds_every_module_and_owns_one_name(wheel):
    names = set(zipfile.ZipFile(wheel).namelist())
    packages = [ROOT / name for name in ("events", "tiering", "kv_connector", "cli")]
    files = [file for p in packages for file in (*p.rglob("*.py"), p / "py.typed")]
    metadata = {name for name in names if name.split("/")[0].endswith(".dist-info")}
    assert names - metadata == {f"kvtier/{file.relative_to(ROOT)}" for file in files}
    assert any(name.endswith("/LICENSE") for name in metadata)


@pytest.mark.parametrize(
    ("tool", "source"),
    [
        ("pip", "wheel"),
        ("uv", "repository"),
        pytest.param("pip", "repository", marks=pytest.mark.soak),
        pytest.param("uv", "wheel", marks=pytest.mark.soak),
    ],
)
def test_a_subscriber_and_the_commands_need_no_engine(install, tmp_path, tool, source):
    programs, cache = install(tool, source), ToyCache()
    cache.put(1)
    publisher = Publisher("tcp://127.0.0.1:0", cache, engine_id="engine", dp_rank=0)
    try:
        heard = run(programs / "python", "-c", SUBSCRIBER, publisher.address)
    finally:
        publisher.close()
    assert heard.strip() == str(cache.held[1].block_hashes)
    assert "no kvtier data" in run(programs / "kvtier", "store", "list", tmp_path)


def test_adding_it_to_vllm_changes_no_other_package(wheel):
    command = UV, "pip", "install", "--dry-run", "--python", sys.executable, f"{wheel}[engine]"
    plan = run(*command, stderr=subprocess.STDOUT)
    assert set(re.findall(r"^ [-+] ([\w.-]+)", plan, re.MULTILINE)) == {"kvtier"}


@pytest.mark.soak
@pytest.mark.timeout(3600)
def test_the_demo_runs_with_the_engine_extra(install):
    programs = install("uv", "repository", "[engine]")
    assert json.loads(run(programs / "kvtier", "demo", "--json"))["answers_match"]
