"""`kvtier demo`: ask a real engine one question five times, with its prompt in each tier."""

import signal
import sys
import tempfile
from functools import partial
from pathlib import Path

import typer

from .._terminal import AsJson


def demo(as_json: AsJson = False) -> None:
    """Ask a real engine about a long text, cold and then from each tier."""
    from rich.console import Console

    from ...kv_connector._version import require_vllm
    from ...tiering._config.settings import SetupError
    from .results import print_json, print_text
    from .server import DemoError, has_gpu
    from .steps import run_steps

    plain_console = partial(Console, markup=False, emoji=False, highlight=False, soft_wrap=True)
    stderr = plain_console(stderr=True)
    # An orderly exit on these signals stops the engine too.
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: sys.exit(1))
    try:
        require_vllm()
        stderr.print("Looking for a GPU")
        gpu = has_gpu()
        with tempfile.TemporaryDirectory(prefix="kvtier-demo-") as folder, stderr.status("Working"):
            results = run_steps(Path(folder), gpu, stderr.print)
    except (SetupError, DemoError, OSError) as error:
        stderr.print(f"The demo stopped: {error}")
        raise typer.Exit(1) from None

    if as_json:
        print_json(results, gpu)
    else:
        print_text(results, gpu, plain_console())
    if not results.answers_match:
        raise typer.Exit(1)
