"""kvtier as users get it, and a Python that lacks it."""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
UV = shutil.which("uv", path=f"{Path(sys.executable).parent}:{os.environ['PATH']}")


def run(*command, cwd="/", stderr=subprocess.PIPE):
    if None in command:
        pytest.skip("uv is not installed")
    env = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}
    done = subprocess.run(
        list(map(str, command)), cwd=cwd, env=env, stdout=subprocess.PIPE, stderr=stderr, text=True
    )
    assert done.returncode == 0, f"{done.stdout}{done.stderr}"
    return done.stdout


def copy_repository(copy):
    """The working tree as a repository of its own, so that builds leave nothing in the checkout."""
    listed = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    for name in listed.split("\0"):
        if (ROOT / name).is_file():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, copy / name)
    author = "-c", "user.name=test", "-c", "user.email=test@localhost"
    for words in (["init"], ["add", "."], [*author, "commit", "--no-gpg-sign", "-m", "Copy"]):
        run("git", *words, cwd=copy)
    return copy


def build_wheel(repository, folder):
    run(UV, "build", "--wheel", "--python", sys.executable, "--out-dir", folder, repository)
    return next(folder.glob("*.whl"))


def python_without_kvtier(folder):
    """An environment with links to every other package of this one."""
    run(sys.executable, "-m", "venv", "--without-pip", folder)
    (packages,) = folder.glob("lib/python*/site-packages")
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if "kvtier" not in entry.name:
            (packages / entry.name).symlink_to(entry)
    if UV:
        (folder / "bin" / "uv").symlink_to(UV)
    return folder / "bin" / "python"
