"""What a dry run is asked, and what it answers. This module imports no vLLM."""

from typing import Any

from msgspec import Struct

from ...events._groups import Group

STAND_IN = "H100"


class Question(Struct):
    arguments: list[str]  # Those of `vllm serve`.
    model: str | None = None  # In place of the one that they name.
    needs_kvtier: bool = True
    elsewhere: bool = False  # Answer for the stand-in, whatever device this machine has.


class Connector(Struct):
    flag: dict[str, Any]  # All of --kv-transfer-config.
    settings: Any  # kvtier's part of it.


class Placement(Struct):
    """The engines that a command starts on this machine."""

    engines: int = 1
    first_rank: int = 0
    machines: int = 1  # How many each of them spans.
    by_ray: bool = False  # If so, they may run on other machines.


class Layout(Struct):
    """An engine's cache, as the tiers store it."""

    groups: list[Group]
    alignment: int
    bytes_per_token: int
    block_bytes: list[int]  # For each rank that stores its own bytes.
    sharers: int = 1  # The most ranks that hold the same bytes.
    lookahead: int = 0


class Refusal(Struct, tag=True):
    """An engine would stop here, or would run without kvtier."""

    message: str


class Doubt(Struct, tag=True):
    """The dry run stopped here, but an engine might not."""

    message: str


class Answer(Struct):
    """The steps fill in the fields in their order, until one of them ends the run with `stop`."""

    stood_in: bool = False
    connector: Connector | None = None
    placement: Placement | None = None
    layout: Layout | None = None
    stop: Refusal | Doubt | None = None
