"""`KVTIER_CHECK`: makes a vLLM process check its own command and exit, and never serve.

vLLM loads its plugins while it builds its argument parser, so this runs before any argument is
read, any port is bound or any weight is loaded.
"""

import contextlib
import os
import shlex
import sys
import traceback
from typing import Any, NoReturn
from unittest.mock import patch

import typer

from .._dry_run.messages import Program
from .._terminal import AsJson, Model, exit_on_error, warn
from .checks import check_launch
from .launch import Launch
from .options import DEFAULT_PROMPT_TOKENS, Options, PromptTokens, SizesOnly
from .output import exit_status, print_report

_ON = ("1", "true", "yes", "on")
_NO_VERDICT = 2
_COMMAND_LINE_MODULE = "vllm.entrypoints.cli.main"
_API_SERVER_MODULE = "vllm.entrypoints.launchers.api_server.entry"
# Every engine calls one of these before it loads weights. Only the second is called by an engine
# whose config was built by hand.
ENGINE_STARTS = (
    "vllm.engine.arg_utils.EngineArgs.create_engine_config",
    "vllm.v1.worker.worker_base.WorkerBase.__init__",
)


def check_instead_of_serving(value: str) -> None:
    """Check this process's server and exit. `value` is that of the variable.

    Any other program goes on until it starts an engine, since a launch script may well run
    `vllm --version` before `vllm serve`.
    """
    launch = _own_launch()
    if launch is None:
        for method in ENGINE_STARTS:
            patch(method, _refuse_engine).start()
        return
    status = _NO_VERDICT
    try:
        _check(launch, value)
    except SystemExit as ending:
        if isinstance(ending.code, int):
            status = ending.code
    except BaseException:
        traceback.print_exc()
    finally:
        _exit(status)


def _own_launch() -> Launch | None:
    """Return this process's command, if it is that of one of vLLM's servers."""
    arguments = sys.argv[1:]
    if any(argument == "-h" or argument.startswith("--help") for argument in arguments):
        return None
    # The stack names the program whichever script, wrapper or `python -m` has started it.
    for frame, _ in traceback.walk_stack(sys._getframe()):
        spec = frame.f_globals.get("__spec__")
        if spec is None or frame.f_code.co_name != "main":
            continue
        if spec.name == _API_SERVER_MODULE:
            return Launch(Program.API_SERVER, arguments)
        if spec.name == _COMMAND_LINE_MODULE and arguments[:1] == ["serve"]:
            return Launch(Program.SERVE, arguments[1:])
    return None


def _check(launch: Launch, value: str) -> None:
    """Check `launch` with the options in `value`. typer then raises `SystemExit`."""
    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)

    @app.command(add_help_option=False)
    def check(
        model: Model = None,
        prompt_tokens: PromptTokens = DEFAULT_PROMPT_TOKENS,
        sizes_only: SizesOnly = False,
        as_json: AsJson = False,
    ) -> None:
        with exit_on_error("check"):
            report = check_launch(launch, Options(model, prompt_tokens, sizes_only))
        print_report(report, as_json, sizes_only)
        raise typer.Exit(exit_status(report))

    try:
        options = _split_options(value)
    except ValueError as error:
        warn("check", f"KVTIER_CHECK={value!r}: {error}")
        return
    app(options, prog_name="KVTIER_CHECK")


def _split_options(value: str) -> list[str]:
    if value.lower() in _ON:
        return []
    if not value.startswith("-"):
        raise ValueError("give 1 to check, 0 to serve, or options such as --json")
    return shlex.split(value)


def _refuse_engine(*_: Any, **__: Any) -> NoReturn:
    try:
        warn(
            "check",
            "KVTIER_CHECK is set, so no engine starts, but it can check only `vllm serve`:"
            " give this program's kv_transfer_config as JSON to `kvtier check`",
        )
    finally:
        _exit(_NO_VERDICT)


def _exit(status: int) -> NoReturn:
    """End the process. A caller could catch an exception, and vLLM loads its plugins only once."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):  # A closed stream must not keep the process alive.
            stream.flush()
    os._exit(status)
