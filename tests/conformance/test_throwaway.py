"""A new tier takes one folder, and its entry in the registry. Nothing else is edited."""

import json
import os
import re
import shutil
import subprocess
import sys

from tests.operations.support import ROOT

from . import throwaway_user

PACKAGES = ("events", "tiering", "kv_connector", "cli")


def register(registry):
    """What docs/adding-a-tier.md says to do: import the spec, and add it to `TIERS`."""
    source, count = re.subn(
        r"^(TIERS: .*?= \[.*?)(,?\s*\])$",
        r"from ._throwaway.spec import FolderSpec\n\1, FolderSpec]",
        registry.read_text(),
        count=1,
        flags=re.MULTILINE | re.DOTALL,
    )
    assert count == 1
    registry.write_text(source)


def test_a_copy_of_the_example_is_a_whole_tier(tmp_path):
    package = tmp_path / "kvtier"
    for name in PACKAGES:
        shutil.copytree(ROOT / name, package / name)
    (package / "__init__.py").touch()  # This package hides the installed one.
    shutil.copytree(ROOT / "examples" / "folder_tier", package / "tiering" / "_throwaway")
    register(package / "tiering" / "_registry.py")

    script = shutil.copy(throwaway_user.__file__, tmp_path)
    url = f"folder://{tmp_path / 'blocks'}"
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    command = [sys.executable, script, url]
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    seen = json.loads(result.stdout)

    assert seen["source"].startswith(str(package))
    assert not seen["has_imported_vllm"]
    assert seen["check"]["status"] == 0
    assert re.search(r"^ok +folder +\S+blocks can be written", seen["check"]["output"], re.M)
    assert seen["misspelt"]["status"] == 1
    assert "did you mean folder_size?" in seen["misspelt"]["output"]
    assert seen["declared"] == "counter"
    assert seen["counts"]["folder_scans"] > 0
    assert seen["counts"]["hit_tokens:folder"] == 2 * 64
    assert seen["read_before"] == [64, 64]
    assert "8 files" in seen["list"]["output"]
    assert seen["purge"]["status"] == 0
    assert seen["purge"]["output"].startswith(f"{url}: 4 files erased\n")
    assert seen["read_after"] == [0, 64]
