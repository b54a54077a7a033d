"""How many tokens the tiers hold, by the engine's own division of its budgets."""

from ...events._groups import Group
from ...tiering._build import staging_for
from ...tiering._config.budget import divide_host
from ...tiering._config.sizes import format_size
from ...tiering._contract.settings import Settings
from ...tiering._ledger.shape import Shape
from ...tiering._scheduler.summary import tokens_in
from ...tiering._worker.arena import whole_pages
from .._dry_run.messages import CacheGeometry
from .report import Report, Sizes


def plain_layout(bytes_per_token: int, block_size: int) -> CacheGeometry:
    """Full attention on one rank."""
    groups = [Group("full", block_size)]
    return CacheGeometry(groups, block_size, bytes_per_token, [bytes_per_token * block_size])


def check_capacity(
    report: Report, settings: Settings, layout: CacheGeometry, prompt_tokens: int
) -> None:
    """Raises `SetupError` if a tier is too small for the model."""
    shape = Shape(layout.groups, layout.alignment, layout.lookahead)
    slots = _slots(settings, layout, shape)
    tokens = {tier: tokens_in(shape, count) for tier, count in slots.items()}
    a_prompt = blocks_of_a_prompt(shape, prompt_tokens)
    prompts = {tier: count // a_prompt for tier, count in slots.items() if a_prompt}
    report.sizes = Sizes(layout.bytes_per_token, tokens, prompts)
    size = f"{format_size(layout.bytes_per_token)} a token"
    if not shape.sparse:
        report.add("ok", "model", f"{size}; {_listed(settings, tokens)} tokens")
        return
    kinds = " and ".join(sorted({group.kind for group in shape.groups} - {"full"}))
    report.add("ok", "model", f"{size}; {_listed(settings, tokens, 'at least ')} tokens")
    if prompts:
        held = f"{_listed(settings, prompts)} prompts of {prompt_tokens:,} tokens"
        report.add("ok", "model", f"with {kinds} layers kept only at a prompt's end, {held}")


def blocks_of_a_prompt(shape: Shape, tokens: int) -> int:
    """All whole blocks of the full groups, and of the others what a hit on its end needs."""
    end = (tokens - 1) // shape.alignment * shape.alignment  # vLLM always computes the last token.
    return sum(
        (tokens if group.kind == "full" else end) // group.block_size - group.first_needed(end)
        for group in shape.groups
    )


def _slots(settings: Settings, layout: CacheGeometry, shape: Shape) -> dict[str, int]:
    sizes = [whole_pages(max(size, 1)) for size in layout.block_bytes]
    common = settings.common
    host = divide_host(common.host_size, sizes, staging_for(settings, shape), layout.sharers)
    slots = {"cpu": host.slots}
    for spec in settings.tiers:
        capacity = spec.capacity(shape, sizes, common, host.slots)
        if capacity is not None:
            slots[spec.name] = capacity
    return slots


def _listed(settings: Settings, counts: dict[str, int], prefix: str = "") -> str:
    titles = {"cpu": "host memory holds"} | {spec.name: spec.title for spec in settings.tiers}
    return " and ".join(f"{titles[tier]} {prefix}{count:,}" for tier, count in counts.items())
