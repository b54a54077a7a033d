"""Actors start however kvtier reached the engine, on a node whose own Python lacks it."""

import json
import shutil

import pytest

from tests.cluster.nodes import Cluster
from tests.installs import ROOT, UV, build_wheel, copy_repository, python_without_kvtier

pytestmark = pytest.mark.slow

# It gives the number of blocks that an actor wrote, once the whole directory has answered too.
_ENGINE = """
def engine(settings):
    from tests.cluster.nodes import eventually
    from tests.cluster.toy import Text, Toy

    with Toy(disk_size="1MiB", **settings) as toy:
        eventually(lambda: toy.level("flushers:ray"))
        if pool := toy.inside.tiers.get("peer"):
            eventually(lambda: (session := pool.membership.session) and all(session.members))
        toy.compute(Text())
        assert toy.flush()
        return toy.count("flushed_blocks:ray"), toy.actor().cwd()

import importlib.util, json, sys
"""
_IN_A_TASK = f"""{_ENGINE}
import ray
assert not importlib.util.find_spec("kvtier")
ray.init(runtime_env=json.loads(sys.argv[2]), log_to_driver=False)
print(json.dumps(ray.get(ray.remote(engine).remote(json.loads(sys.argv[1])))))
"""
_HERE = f"{_ENGINE}print(json.dumps(engine(json.loads(sys.argv[1]))))"


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    return python_without_kvtier(tmp_path_factory.mktemp("bare"))


@pytest.fixture(scope="module")
def bare(python, tmp_path_factory):
    (only_tests := tmp_path_factory.mktemp("path")).joinpath("tests").symlink_to(ROOT / "tests")
    with Cluster(1, python, PYTHONPATH=str(only_tests), UV_OFFLINE="1") as cluster:
        yield cluster


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    source = copy_repository(tmp_path_factory.mktemp("source"))
    return build_wheel(source, tmp_path_factory.mktemp("dist"))


@pytest.fixture
def project(tmp_path):
    """A user's folder, with a copy of kvtier in it."""
    for name in ("events", "tiering"):
        shutil.copytree(ROOT / name, tmp_path / "project" / "kvtier" / name)
    return tmp_path / "project"


def soak(*values):
    return [pytest.param(value, marks=pytest.mark.soak) for value in values]


@pytest.mark.parametrize("field", ["py_modules", *soak("working_dir", "pip", "uv")])
def test_kvtier_from_a_runtime_env(bare, project, tmp_path, request, field):
    if field in ("pip", "uv"):
        options = "pip_install_options" if field == "pip" else "uv_pip_install_options"
        packages = [str(request.getfixturevalue("wheel"))]
        value = {"packages": packages, options: ["--no-index", "--no-deps"]}
    else:
        value = str(project) if field == "working_dir" else [str(project / "kvtier")]
    settings = {"disk_path": str(tmp_path / "disk"), "pool": field}
    printed = bare.run("-c", _IN_A_TASK, json.dumps(settings), json.dumps({field: value}), cwd="/")
    assert json.loads(printed.splitlines()[-1])[0] == 20


@pytest.mark.skipif(not UV, reason="uv is not installed")
@pytest.mark.parametrize("ray", ["a cluster", *soak("private")])
def test_uv_run_copies_nothing(bare, python, project, tmp_path, ray):
    # It is more than Ray agrees to copy, and takes no room.
    with open(project / "weights", "wb") as weights:
        weights.truncate(600 << 20)
    (project / "engine.py").write_text(_HERE)
    settings = {"disk_path": str(tmp_path / "disk")}
    address = bare.address if ray == "a cluster" else ""
    command = "run", "--no-project", "--python", python, "engine.py", json.dumps(settings)
    printed = bare.run(*command, program=UV, cwd=project, RAY_ADDRESS=address)
    written, folder = json.loads(printed.splitlines()[-1])
    assert written == 20 and "runtime_resources" not in folder
