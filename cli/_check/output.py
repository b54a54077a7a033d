"""Prints a check's report, and gives its exit status."""

import json

import typer

from .._terminal import printable
from .report import Report

_COLOURS = {"ok": "green", "warning": "yellow", "error": "red", "not checked": "cyan"}
_STATUS_BY_VERDICT = {True: 0, False: 1, None: 2}


def print_report(report: Report, as_json: bool, sizes_only: bool) -> None:
    if as_json:
        typer.echo(json.dumps(report.as_json()))
        return
    for level, subject, message in report.findings:
        mark = typer.style(f"{level:<12}", fg=_COLOURS[level])
        typer.echo(f"{mark}{subject:<9}{printable(message)}")
    typer.echo(_last_line(report, sizes_only))


def exit_status(report: Report) -> int:
    return _STATUS_BY_VERDICT[report.verdict]


def _last_line(report: Report, sizes_only: bool) -> str:
    if report.verdict is None:
        return "There is no verdict."
    if not report.verdict:
        return "An engine would not start with kvtier."
    if sizes_only:
        return "These are sizes only: this machine was not checked."
    if report.has("not checked"):
        return "Nothing that was checked would stop start-up."
    return "Nothing here would stop start-up."
