"""The work of `kvtier purge`: it asks the engines and the stored data, and adds up receipts."""

import os
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

import typer

from ..tiering._ledger.origins import Erasure
from ..tiering._registry import stored_at
from ..tiering._runtime.receipts import Receipt, problems_in
from ._engines import RunningEngine, collect_receipts
from ._terminal import plural, printable, warn


class EngineOutcome(NamedTuple):
    name: str
    problem: str | None
    advice: list[str]


class Outcome(NamedTuple):
    engines: list[EngineOutcome]
    stored: list[Receipt]  # From the data that was erased with no engine.

    @property
    def is_clean(self) -> bool:
        if any(engine.problem is not None for engine in self.engines):
            return False
        return problems_in(self.stored) is None


def erase_everywhere(
    engines: Sequence[RunningEngine],
    given: Sequence[str],
    key_files: Sequence[Path],
    tenant: int,
    seconds: float,
) -> Outcome:
    """Erase a tenant from these engines, from where they store, and from the given addresses."""
    addresses, stored = _addresses_of(engines, key_files)
    places = stored_at([*given, *addresses], key_files)
    visited = {os.fsencode(address) for place in places for address in place.addresses}

    answers = collect_receipts(engines, seconds, "purge", tenant)
    finished = {part for receipts in answers for each in receipts for part in each.finished}
    for place in places:
        place.search_below(given)
        stored += place.erase(Erasure(tenant), finished)
    # Until now, an engine could read the tenant's tokens back from what another had stored.
    if all(_unsettled(receipts, visited) is None for receipts in answers):
        answers = collect_receipts(engines, seconds, "purge", tenant)

    outcomes = []
    for engine, receipts in zip(engines, answers, strict=True):
        # Without its description, the places where it stores have not been searched.
        problem = _unsettled(receipts, visited) or engine.problem
        advice = [receipt.advice for receipt in receipts if receipt.advice]
        outcomes.append(EngineOutcome(engine.name, problem, advice))
    return Outcome(outcomes, stored)


def show(outcome: Outcome) -> None:
    problems = []
    for engine in outcome.engines:
        if engine.problem is None:
            typer.echo(printable(f"{engine.name}: erased"))
        else:
            problems.append(f"{engine.name}: {engine.problem}")
        for advice in engine.advice:
            warn("purge", f"{engine.name}: {advice}")
    for receipt in outcome.stored:
        if receipt.problem is None:
            count = plural(receipt.amount, receipt.unit)
            typer.echo(printable(f"{receipt.place}: clear ({count} erased now)"))
        else:
            problems.append(f"{receipt.place}: {receipt.problem}")
    if not outcome.engines and not outcome.stored:
        typer.echo("No engine is running here, and nothing is stored there.")
    for problem in problems:
        warn("purge", f"not erased from {problem}")


def _addresses_of(
    engines: Sequence[RunningEngine], key_files: Sequence[Path]
) -> tuple[list[str], list[Receipt]]:
    """Where the engines store, and a receipt for each such place that this command cannot open."""
    named = dict.fromkeys(os.fsdecode(each) for engine in engines for each in engine.addresses)
    usable = []
    refusals = []
    for address in named:
        try:
            stored_at([address], key_files)
        except (ValueError, OSError) as error:
            refusals.append(Receipt(address, 0, "record", str(error)))
        else:
            usable.append(address)
    return usable, refusals


def _unsettled(receipts: Sequence[Receipt], visited: Collection[bytes]) -> str | None:
    """An engine's problems, less those about places that have given a receipt of their own."""

    def is_settled(receipt: Receipt) -> bool:
        return bool(receipt.left_at) and all(address in visited for address in receipt.left_at)

    return problems_in(receipt for receipt in receipts if not is_settled(receipt))
