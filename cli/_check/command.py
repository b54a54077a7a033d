"""`kvtier check`: would an engine start here with these settings, or with this command?"""

from typing import Annotated

import typer
from typer import Option

from .._model_size import BytesPerToken
from .._terminal import AsJson, KvDtype, Model, exit_on_error
from .options import DEFAULT_PROMPT_TOKENS, EngineFlags, Options, PromptTokens, SizesOnly

Ranks = Annotated[int | None, Option(min=1, max=1024, help="As vLLM's flag.")]


def check(
    settings: Annotated[
        str,
        typer.Argument(
            help="One plain `vllm serve` command, its --config YAML, or the JSON of the settings or"
            " of --kv-transfer-config: inline, as a file, or - for stdin."
        ),
    ],
    model: Model = None,
    bytes_per_token: BytesPerToken = None,
    kv_dtype: KvDtype = "auto",
    block_size: Annotated[
        int | None, Option(min=1, max=1 << 14, help="As vLLM's flag. A GPU's default is 64.")
    ] = None,
    data_parallel_size: Annotated[
        int | None, Option(min=1, max=1024, help="The data-parallel ranks on this machine.")
    ] = None,
    tensor_parallel_size: Ranks = None,
    pipeline_parallel_size: Ranks = None,
    prompt_tokens: PromptTokens = DEFAULT_PROMPT_TOKENS,
    sizes_only: SizesOnly = False,
    as_json: AsJson = False,
) -> None:
    """Say if an engine would start here. Exit with 1 if not, and with 2 if that cannot be told.

    To check a script, a container or a pod, run it with KVTIER_CHECK=1 instead.
    """
    from .checks import check_json, check_launch
    from .output import exit_status, print_report
    from .read_input import read_input

    engine = EngineFlags(
        kv_dtype, block_size, data_parallel_size, tensor_parallel_size, pipeline_parallel_size
    )
    options = Options(model, prompt_tokens, sizes_only, bytes_per_token, engine)
    with exit_on_error("check"), read_input(settings, has_model=bool(model)) as given:
        if isinstance(given, str):
            report = check_json(given, options)
        else:
            report = check_launch(given, options)
    print_report(report, as_json, sizes_only)
    raise typer.Exit(exit_status(report))
