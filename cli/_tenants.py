"""`kvtier tenants`: who uses the caches of the engines on this machine."""

import json
from collections import Counter
from collections.abc import Iterable
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Option

from ._salts import read_salt
from ._terminal import AsJson, exit_on_error, name_tiers, printable, warn

if TYPE_CHECKING:
    from ..tiering._runtime.control import TenantUse

_SECONDS = 60.0
_HELD_IN = ("gpu", "cpu", "disk")

_Figures = dict[str, Any]


def tenants(
    salt: Annotated[
        str | None, Option(help="Show only this cache_salt's tenant. With -, read it from stdin.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """List each tenant's hit rate, bytes and evictions, in your engines on this machine.

    Exit with 1 if an engine cannot be reached or there is none, and with 3 if none knows the salt.
    """
    from ..tiering._ledger.origins import named_tenant
    from ..tiering._runtime.control import TenantUse, reach_engines
    from ._engines import NO_ENGINE, Unanswered, ask_each, describe_all

    with exit_on_error("tenants"):
        wanted = None if salt is None else named_tenant(read_salt() if salt == "-" else salt)
    with exit_on_error("tenants", 1), reach_engines() as reached:
        engines = describe_all(reached)
        if not engines:
            raise ValueError(NO_ENGINE)
        answers = ask_each(engines, _SECONDS, list[TenantUse], "tenants")
    uses: list[TenantUse] = []
    problems = []
    for engine, answer in zip(engines, answers, strict=True):
        if isinstance(answer, Unanswered):
            problems.append(f"{engine.name}: {answer.why}")
        else:
            uses += [use for use in answer if wanted in (None, use.tenant)]
    figures = _added_up(uses)
    if as_json:
        typer.echo(json.dumps({"tenants": figures, "problems": problems}))
    elif figures:
        _print_table(figures)
    for problem in problems:
        warn("tenants", problem)
    if problems:
        raise typer.Exit(1)
    if not figures:
        warn("tenants", "no engine knows that salt" if wanted else "there has been no request yet")
        raise typer.Exit(3 if wanted else 0)


def _added_up(uses: Iterable["TenantUse"]) -> list[_Figures]:
    """Each tenant's figures over all engines. The one that holds the most comes first."""
    from ..tiering._usage.tenants import digest_of

    by_tenant: dict[int, list[TenantUse]] = {}
    for use in uses:
        by_tenant.setdefault(use.tenant, []).append(use)
    figures: list[_Figures] = []
    for tenant, own in by_tenant.items():
        prompt_tokens = sum(use.prompt_tokens for use in own)
        hits = _sum(use.hit_tokens for use in own)
        figures.append(
            {
                "tenant": digest_of(tenant),
                "requests": sum(use.requests for use in own),
                "prompt_tokens": prompt_tokens,
                "hit_rate": hits.total() / prompt_tokens if prompt_tokens else None,
                "hit_tokens": hits,
                "held_bytes": _sum(use.held_bytes for use in own),
                "evicted_blocks": _sum(use.evicted_blocks for use in own),
            }
        )
    return sorted(figures, key=lambda each: -each["held_bytes"].total())


def _sum(counts: Iterable[dict[str, int]]) -> Counter[str]:
    return sum(map(Counter, counts), Counter[str]())


def _print_table(figures: list[_Figures]) -> None:
    from ..tiering._config.sizes import format_size

    rows = [["tenant", "requests", "hit rate", *map(name_tiers, _HELD_IN), "evicted"]]
    for each in figures:
        rate = "-" if each["hit_rate"] is None else f"{each['hit_rate']:.1%}"
        sizes = [format_size(each["held_bytes"][tier]) for tier in _HELD_IN]
        evicted = f"{each['evicted_blocks'].total():,}"
        rows.append([each["tenant"] or "(no salt)", f"{each['requests']:,}", rate, *sizes, evicted])
    for name, *cells in rows:
        typer.echo(printable(f"{name:<12}" + "".join(f"{cell:>11}" for cell in cells)))
