"""`kvtier check`: would an engine start here with these settings?"""

import json
from typing import Annotated

import typer
from typer import Option

from .._model_size import bytes_per_token
from .._terminal import AsJson, KvDtype, Model, exit_on_error, printable

_COLOURS = {"ok": "green", "warning": "yellow", "error": "red"}


def check(
    settings: Annotated[
        str, typer.Argument(help="Settings or --kv-transfer-config: JSON, a file, or - for stdin.")
    ],
    model: Model = None,
    kv_dtype: KvDtype = "auto",
    block_size: Annotated[int, Option(min=1, max=1 << 14, help="As vLLM's --block-size.")] = 64,
    data_parallel_size: Annotated[
        int, Option(min=1, max=1024, help="The data-parallel ranks on this machine.")
    ] = 1,
    as_json: AsJson = False,
) -> None:
    """Validate settings against this machine. Exit with 1 if an engine would not start."""
    from .checks import Checks
    from .parse_flag import read_text

    with exit_on_error("check"):
        text = read_text(settings)
        token_bytes = bytes_per_token(model, kv_dtype) if model else None
    checks = Checks(text, token_bytes, block_size, data_parallel_size)
    passed = all(finding.level != "error" for finding in checks.findings)
    if as_json:
        report = {
            "ok": passed,
            "settings": checks.settings and checks.settings.model_dump(mode="json"),
            "findings": [finding._asdict() for finding in checks.findings],
            "bytes_per_token": token_bytes,
            "tokens": checks.tokens,
        }
        typer.echo(json.dumps(report))
    else:
        for level, subject, message in checks.findings:
            mark = typer.style(f"{level:<8}", fg=_COLOURS[level])
            typer.echo(f"{mark}{subject:<9}{printable(message)}")
        typer.echo("Nothing here would stop start-up." if passed else "An engine would not start.")
    raise typer.Exit(int(not passed))
