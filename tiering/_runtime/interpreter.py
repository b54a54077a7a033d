"""Says how to start another Python that imports the same kvtier as this one."""

import os
import site
import sys
from pathlib import Path
from typing import NamedTuple


class Interpreter(NamedTuple):
    executable: str
    path: str  # For PYTHONPATH.


def this_interpreter() -> Interpreter:
    """This Python and its import path. Folders are absolute, as the child may start elsewhere."""
    listed = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    folders = list(map(os.path.abspath, listed))
    # kvtier may lie beside a script, or in the packages of a user who does not run Ray.
    root = str(Path(os.path.abspath(__file__)).parents[3])
    if root in map(os.path.abspath, sys.path) and root not in (*folders, *site.getsitepackages()):
        folders.append(root)
    return Interpreter(sys.executable, os.pathsep.join(folders))
