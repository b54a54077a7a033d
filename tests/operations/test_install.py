"""Installing as users do: from a wheel or a git URL, with pip or uv, away from the checkout."""

import json
import re
import shutil
import subprocess
import sys
import zipfile
from contextlib import closing
from importlib.metadata import version

import pytest

from kvtier import tiering
from kvtier.events._publisher import Publisher
from tests import models
from tests.cluster import jobs
from tests.cluster.nodes import FullRay
from tests.connector import test_shapes
from tests.events.support import ToyCache
from tests.forked import Forker
from tests.installs import UV, build_wheel, copy_repository, run

from .support import ROOT

pytestmark = pytest.mark.slow

SUBSCRIBER = """
import importlib.util, sys
from kvtier import events
assert events.__file__.startswith(sys.prefix)
assert not any(map(importlib.util.find_spec, ("vllm", "torch", "ray")))
with events.Subscriber(sys.argv[1]) as subscriber:
    print(next(m.event.block_hashes for m in subscriber if isinstance(m.event, events.Stored)))
"""


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    return copy_repository(tmp_path_factory.mktemp("source"))


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    return build_wheel(repository, tmp_path_factory.mktemp("dist"))


@pytest.fixture
def install(request, tmp_path):
    """Installs into an empty environment, and gives its folder of programs."""

    def install(tool, source, extras="", *others):
        path = request.getfixturevalue(source)
        # The pip that comes with Python 3.11 refuses a git URL that has no host.
        url = path.as_uri()
        url = url.replace("file://", "git+file://localhost") if path.is_dir() else url
        wanted = f"kvtier{extras} @ {url}"
        run(sys.executable, "-m", "venv", "--without-pip", tmp_path / "env")
        python = tmp_path / "env" / "bin" / "python"
        if tool == "uv":
            run(UV, "pip", "install", "--python", python, wanted, *others)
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


@pytest.mark.parametrize("extra", ["ray", "engine"])
def test_adding_it_to_vllm_changes_no_other_package(wheel, extra):
    command = UV, "pip", "install", "--dry-run", "--python", sys.executable, f"{wheel}[{extra}]"
    plan = run(*command, stderr=subprocess.STDOUT)
    assert set(re.findall(r"^ [-+] ([\w.-]+)", plan, re.MULTILINE)) == {"kvtier"}


def where_it_is():
    return tiering.__file__, version("vllm")


@pytest.mark.soak
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("source", ["wheel", "repository"])
def test_beside_the_newest_vllm_every_kind_of_model_hits_exactly(install, tmp_path, source):
    programs = install("uv", source, "[ray]", f"vllm=={version('vllm')}", "pytest")
    with closing(Forker(programs / "python", PYTHONPATH="")) as forked:
        file, release = forked(where_it_is)
        assert file.startswith(str(programs.parent)) and release == version("vllm")
        for shape in ("full attention", "window and full", "lfm2", "mamba2"):
            (folder := tmp_path / shape).mkdir()
            test_shapes.test_hits_are_exact_and_predicted(forked, folder, shape)


@pytest.mark.soak
@pytest.mark.timeout(3600)
def test_the_demo_runs_with_the_engine_extra(install):
    programs = install("uv", "repository", "[engine]")
    assert json.loads(run(programs / "kvtier", "demo", "--json"))["answers_match"]


@pytest.mark.soak
@pytest.mark.timeout(3600)
def test_it_runs_from_a_git_url_beside_rays_llm_libraries(install, tmp_path):
    programs = install("uv", "repository", "[engine]", "ray[llm]")
    python = programs / "python"
    run(UV, "pip", "check", "--python", python)
    where = run(python, "-c", "import kvtier.tiering as t; print(t.__file__)")
    assert where.startswith(str(programs.parent))
    assert json.loads(run(programs / "kvtier", "demo", "--json"))["answers_match"]
    examples = shutil.copytree(jobs.EXAMPLES, tmp_path / "examples")
    (documents := tmp_path / "documents").mkdir()
    with FullRay(python, PYTHONPATH="") as ray:
        jobs.assert_data_llm_shares(ray, models.llama(tmp_path / "model"), documents, examples)
