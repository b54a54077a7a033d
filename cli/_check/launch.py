"""A command that starts vLLM's server, as the check takes it."""

from dataclasses import dataclass, field

from .._dry_run.messages import Program


@dataclass(frozen=True)
class Launch:
    """A server's program and arguments, with the variables that its command sets."""

    program: Program
    arguments: list[str]
    variables: dict[str, str] = field(default_factory=dict)
    warning: str | None = None  # The text that it was read from may have a flaw.


class NeedsShellError(ValueError):
    """Only the user's own shell, container or pod can tell which command an input runs."""

    def __init__(self, reason: str) -> None:
        super().__init__(
            f"{reason}: run it as usual with KVTIER_CHECK=1 in its environment, as in"
            " `KVTIER_CHECK=1 bash start.sh` or `docker run -e KVTIER_CHECK=1`, and `vllm serve`"
            " will print the check and exit"
        )
