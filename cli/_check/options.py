"""The options of a check, apart from its input."""

from typing import Annotated, NamedTuple

from typer import Option

from .._model_size import dtype_flags

DEFAULT_PROMPT_TOKENS = 8192

PromptTokens = Annotated[
    int, Option(min=1, max=1 << 30, help="Count how many prompts of this length fit.")
]
SizesOnly = Annotated[
    bool, Option("--sizes-only", help="Size the tiers for another machine, and skip this one.")
]


class EngineFlags(NamedTuple):
    """The options that stand for vLLM's own flags. A count is None if it was not given."""

    kv_dtype: str = "auto"
    block_size: int | None = None
    data_parallel_size: int | None = None
    tensor_parallel_size: int | None = None
    pipeline_parallel_size: int | None = None

    def as_arguments(self) -> list[str]:
        counts = {
            "--block-size": self.block_size,
            "--data-parallel-size": self.data_parallel_size,
            "--tensor-parallel-size": self.tensor_parallel_size,
            "--pipeline-parallel-size": self.pipeline_parallel_size,
        }
        arguments = [f"{flag}={count}" for flag, count in counts.items() if count is not None]
        if self.kv_dtype != "auto":
            arguments += dtype_flags(self.kv_dtype)
        return arguments


class Options(NamedTuple):
    """Which model to size the tiers for, and whether to check this machine too."""

    model: str | None
    prompt_tokens: int
    sizes_only: bool
    bytes_per_token: int | None = None
    engine: EngineFlags = EngineFlags()
