"""`kvtier simulate`: hit rates for a trace, to choose sizes by."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from ...tiering._config.sizes import parse_size
from .._model_size import BytesPerToken, ModelSize, size_model
from .._terminal import AsJson, KvDtype, Model, exit_on_error
from .clock import UNITS

_Size = Annotated[
    str | None, Option(metavar="SIZE", help="For each engine, such as 64GiB. Needs --model.")
]


def simulate(
    files: Annotated[
        list[Path],
        typer.Argument(
            help="JSON lines, perhaps gzipped, or - for stdin: logs of generation requests,"
            " or a trace with hash_ids, as `kvtier record` writes."
        ),
    ],
    capacity_tokens: Annotated[
        int | None, Option(min=0, max=1 << 50, help="One tier of this many tokens for each engine.")
    ] = None,
    model: Model = None,
    bytes_per_token: BytesPerToken = None,
    kv_dtype: KvDtype = "auto",
    device_size: _Size = None,
    host_size: _Size = None,
    disk_size: _Size = None,
    remote_size: Annotated[
        str | None, Option(metavar="SIZE", help="A bucket for all engines. Needs --model.")
    ] = None,
    tenant_share: Annotated[float, Option(help="As the setting tenant_share.")] = 1.0,
    policy: Annotated[str | None, Option(help="adaptive, the default, or lru.")] = None,
    engines: Annotated[int, Option(min=1, max=1024, help="Engines that share the trace.")] = 1,
    routing: Annotated[str, Option(help="round-robin, best-match or pool.")] = "round-robin",
    block_size: Annotated[
        int | None,
        Option(
            min=1,
            max=1 << 14,
            help="Tokens in a block: the engine's for requests (16), or each of hash_ids (512).",
        ),
    ] = None,
    time_unit: Annotated[
        str | None, Option(help="Of timestamps that are not dates: s, ms, us or ns.")
    ] = None,
    tokenizer: Annotated[
        str | None,
        Option(help="A folder or a Hugging Face name. By default --model, or the log's model."),
    ] = None,
    sweep: Annotated[
        bool, Option("--sweep", help="Try the slowest tier from an eighth to 8 times its size.")
    ] = False,
    plot: Annotated[
        Path | None, Option(metavar="FILE.svg", help="Sweep, and draw the result in this file.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Replay a trace or a request log through kvtier's eviction, and print the hit rates.

    If no size is given, a range of sizes is tried.
    """
    from .reader import read_trace
    from .simulation import Simulation, choose_setup

    tiers = {"device": device_size, "host": host_size, "disk": disk_size, "remote": remote_size}
    given = {tier: text for tier, text in tiers.items() if text is not None}
    with exit_on_error("simulate"):
        if plot and plot.suffix.lower() != ".svg":
            raise ValueError(f"--plot draws SVG, so {plot} should end in .svg")
        if plot and not plot.parent.is_dir():
            raise ValueError(f"cannot write {plot}: {plot.parent} is not a folder")
        if time_unit not in (None, *UNITS):
            raise ValueError(f"--time-unit must be one of {', '.join(UNITS)}, not {time_unit!r}")
        if given and capacity_tokens is not None:
            raise ValueError("give either --capacity-tokens or the tiers' sizes, not both")
        if model is None and bytes_per_token is None and (given or kv_dtype != "auto"):
            option = f"--{next(iter(given))}-size" if given else "--kv-dtype"
            raise ValueError(f"{option} needs --model or --bytes-per-token, to size a token")
        sizes = {tier: _parse_size(tier, text) for tier, text in given.items()}
        setup = choose_setup(policy, engines, routing, tenant_share)
        size = None
        if bytes_per_token is not None:
            size = ModelSize(bytes_per_token, kinds=None)
        elif model is not None:
            size = size_model(model, kv_dtype)
        if capacity_tokens is not None:
            sizes["host"] = capacity_tokens * (size.bytes_per_token if size else 1)
        run = Simulation(read_trace(files, block_size, time_unit, tokenizer or model), sizes, size)
        setup = run.sized(setup)
        if sweep or plot or not sizes:
            run.sweep(setup, as_json, plot)
        else:
            run.once(setup, as_json)


def _parse_size(tier: str, text: str) -> int:
    try:
        return parse_size(text)
    except ValueError as error:
        raise ValueError(f"--{tier}-size: {error}") from None
