"""Lists each assumption of kvtier's that the installed vLLM breaks. `make try-vllm` runs it."""

import argparse
import contextlib
import io
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest

from kvtier.kv_connector import _version

from .support import ROOT


class Failures:
    """A pytest plugin that keeps a line for each thing that is wrong."""

    def __init__(self):
        self.lines = []

    def pytest_exception_interact(self, node, call):
        error = call.excinfo.value
        if isinstance(error, AssertionError) and str(error):
            self.lines += str(error).splitlines()
            return
        subject = node.name.removeprefix("test_").replace("_", " ")
        if isinstance(error, AssertionError):
            self.lines.append(f"no longer true: {subject}")
        else:
            cause = error.__cause__ or error
            self.lines.append(f"{type(cause).__name__}: {first_line(cause)} (for: {subject})")


def first_line(error):
    return str(error).partition("\n")[0]


def treat_as(release):
    """Have kvtier use that release's adapter, whichever vLLM is installed."""
    _version.require_vllm = lambda: metadata.version("vllm")
    _version.vllm_release = lambda: release


def contract_failures():
    failures, output = Failures(), io.StringIO()
    options = "--assert=plain", "--continue-on-collection-errors", "-p", "no:cacheprovider"
    with contextlib.redirect_stdout(output):
        status = pytest.main([str(Path(__file__).parent), *options], plugins=[failures])
    if status and not failures.lines:
        sys.exit(f"The contract tests could not be run:\n{output.getvalue()}")
    return failures.lines


def type_errors():
    """mypy sees the attributes, arguments and results that the typed source uses."""
    command = (
        sys.executable,
        "-m",
        "mypy",
        "--no-error-summary",
        "--cache-dir",
        f"{sys.prefix}/mypy",
    )
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    lines = [line for line in done.stdout.splitlines() if ": error: " in line]
    if done.returncode and not lines:
        sys.exit(f"mypy could not be run:\n{done.stdout}{done.stderr}")
    return [line.removeprefix("build/typing/kvtier/") for line in lines]


def main():
    installed = metadata.version("vllm")
    own = ".".join(installed.split(".")[:2])
    parser = argparse.ArgumentParser(prog="python -m tests.contract", description=__doc__)
    parser.add_argument(
        "--adapter",
        choices=_version.SUPPORTED,
        default=own if own in _version.SUPPORTED else _version.SUPPORTED[-1],
        help="the release whose adapter to use (default: its own, or else the newest)",
    )
    parser.add_argument("--no-types", action="store_true", help="leave out mypy")
    arguments = parser.parse_args()
    treat_as(arguments.adapter)
    lines = contract_failures()
    # The source is typed for the newest release, so mypy has nothing to say of an older one.
    if not arguments.no_types and own not in _version.SUPPORTED[:-1]:
        lines += type_errors()
    lines = list(dict.fromkeys(lines))
    print(*lines, f"vLLM {installed} breaks {len(lines)} of kvtier's assumptions.", sep="\n")
    return 1 if lines else 0


if __name__ == "__main__":
    sys.exit(main())
