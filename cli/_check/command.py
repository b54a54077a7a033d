"""`kvtier check`: would an engine start here with these settings, or with this command?"""

import json
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from .._terminal import AsJson, KvDtype, Model, exit_on_error, printable

if TYPE_CHECKING:
    from .report import Report

_COLOURS = {"ok": "green", "warning": "yellow", "error": "red", "not checked": "cyan"}
_STATUS = {True: 0, False: 1, None: 2}

Ranks = Annotated[int | None, Option(min=1, max=1024, help="As vLLM's flag.")]


def check(
    settings: Annotated[
        str,
        typer.Argument(
            help="A `vllm serve` command, its --config YAML, or the JSON of the settings or of"
            " --kv-transfer-config: inline, as a file, or - for stdin."
        ),
    ],
    model: Model = None,
    kv_dtype: KvDtype = "auto",
    block_size: Annotated[
        int | None, Option(min=1, max=1 << 14, help="As vLLM's flag. A GPU's default is 64.")
    ] = None,
    data_parallel_size: Annotated[
        int | None, Option(min=1, max=1024, help="The data-parallel ranks on this machine.")
    ] = None,
    tensor_parallel_size: Ranks = None,
    pipeline_parallel_size: Ranks = None,
    prompt_tokens: Annotated[
        int, Option(min=1, max=1 << 30, help="Count how many prompts of this length fit.")
    ] = 8192,
    sizes_only: Annotated[
        bool, Option("--sizes-only", help="Size the tiers for another machine, and skip this one.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Say if an engine would start here. Exit with 1 if not, and with 2 if that cannot be told."""
    from .checks import Options, check_json, check_launch
    from .read_input import read_input

    counts = {
        "block-size": block_size,
        "data-parallel-size": data_parallel_size,
        "tensor-parallel-size": tensor_parallel_size,
        "pipeline-parallel-size": pipeline_parallel_size,
    }
    stated = {name: count for name, count in counts.items() if count}
    options = Options(model, kv_dtype, stated, prompt_tokens, sizes_only)
    with exit_on_error("check"), read_input(settings, has_model=bool(model)) as given:
        if isinstance(given, str):
            report = check_json(given, options)
        else:
            report = check_launch(given, options)
    if as_json:
        typer.echo(json.dumps(report.as_json()))
    else:
        for level, subject, message in report.findings:
            mark = typer.style(f"{level:<12}", fg=_COLOURS[level])
            typer.echo(f"{mark}{subject:<9}{printable(message)}")
        typer.echo(_last_line(report, sizes_only))
    raise typer.Exit(_STATUS[report.verdict])


def _last_line(report: "Report", sizes_only: bool) -> str:
    if report.verdict is None:
        return "There is no verdict."
    if not report.verdict:
        return "An engine would not start with kvtier."
    if sizes_only:
        return "These are sizes only: this machine was not checked."
    if report.has("not checked"):
        return "Nothing that was checked would stop start-up."
    return "Nothing here would stop start-up."
