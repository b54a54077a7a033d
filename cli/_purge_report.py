"""What `kvtier purge` prints, and its exit status."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import typer

from ..tiering._board.verdict import Verdict, verdict_of, why_not_found
from ..tiering._runtime.receipts import Receipt
from ._terminal import plural, printable, warn


class Report(NamedTuple):
    salt: str  # It is never printed.
    purge_id: str | None
    receipts: list[Receipt]


def exit_status(reports: Sequence[Report]) -> Verdict:
    """1 if any salt's purge is incomplete, or else 3 if any salt was not found, or else 0."""
    verdicts = {verdict_of(report.receipts) for report in reports}
    return min(verdicts - {Verdict.ERASED}, default=Verdict.ERASED)


def show(reports: Sequence[Report], is_dry_run: bool, as_json: bool) -> None:
    if as_json:
        fields = {"status": exit_status(reports), "dry_run": is_dry_run}
        typer.echo(json.dumps(fields | {"salts": list(map(_as_json, reports))}))
        return
    for number, report in enumerate(reports, 1):
        _show_one(report, f"salt {number}: " if len(reports) > 1 else "", is_dry_run)


def _show_one(report: Report, prefix: str, is_dry_run: bool) -> None:
    verb = "found" if is_dry_run else "erased"
    for receipt in report.receipts:
        if receipt.amount or (receipt.problem is None and receipt.advice is None):
            count = plural(receipt.amount, receipt.unit)
            typer.echo(printable(f"{prefix}{receipt.where}: {count} {verb}"))
    for receipt in report.receipts:
        if receipt.advice:
            warn("purge", f"{prefix}{receipt.where}: {receipt.advice}")
        if receipt.problem is not None:
            failure = "not counted in" if is_dry_run else "not erased from"
            warn("purge", f"{prefix}{failure} {receipt.where}: {receipt.problem}")
    verdict = verdict_of(report.receipts)
    if verdict is Verdict.NOT_FOUND:
        warn("purge", prefix + why_not_found(report.salt))
    elif verdict is Verdict.ERASED and report.purge_id:
        typer.echo(f"{prefix}The purge {report.purge_id} is complete.")


def _as_json(report: Report) -> dict[str, Any]:
    places = [
        {
            "engine": receipt.engine or None,
            "place": receipt.place,
            "amount": receipt.amount,
            "unit": receipt.unit,
            "problem": receipt.problem,
            "advice": receipt.advice,
        }
        for receipt in report.receipts
    ]
    return {"purge": report.purge_id, "status": verdict_of(report.receipts), "places": places}
