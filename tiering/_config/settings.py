"""The settings that belong to no tier. Each tier declares its own, in its spec."""

from typing import Annotated, Literal, get_args

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from ...events._endpoints import well_formed
from ...events._key_file import MAKE_KEY
from .._policy.registry import DEFAULT_POLICY, POLICIES
from .values import KeyFile, Name, Number, Size, one_of

_TEN_YEARS = 10 * 365 * 86_400

_CopyPath = Literal["auto", "dma", "plain"]


class SetupError(ValueError):
    """kvtier cannot start as asked. The message names the cause and the fix."""

    kind = "setup"  # For `RemoteError`, when a worker raises it.


def _words(given: object) -> tuple[str, ...]:
    items = given if isinstance(given, list | tuple | set | frozenset) else [given]
    return tuple(sorted({str(item).strip().lower() for item in items}))


class CommonSettings(BaseModel):
    """The manager sees only these, so it cannot depend on a tier's setting."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    host_size: Size = 4 << 30
    ray_address: Name | None = None
    events_endpoint: Annotated[str, AfterValidator(well_formed)] | None = None
    events_key_file: KeyFile | None = None
    allow_unencrypted: Annotated[tuple[str, ...], BeforeValidator(_words)] = ()
    policy: Annotated[str, one_of(*POLICIES)] = DEFAULT_POLICY
    copy_path: Annotated[_CopyPath, one_of(*get_args(_CopyPath))] = "auto"
    tenant_share: Annotated[Number, Field(ge=0, le=1)] = 1.0
    priority_share: Annotated[Number, Field(ge=0, le=1)] = 0.5
    max_age_s: Annotated[Number, Field(ge=1, le=_TEN_YEARS)] | None = None

    @property
    def events_are_open(self) -> bool:
        """Whether other users could read kvtier's stream. An `ipc://` one admits none of them."""
        on_tcp = (self.events_endpoint or "").startswith("tcp://")
        return on_tcp and not self.events_key_file

    def conflict(self) -> str | None:
        """What is wrong with these settings together, if anything, and how to mend it."""
        if self.events_key_file and not self.events_endpoint:
            return "events_key_file needs events_endpoint: add one, or leave it out"
        if self.events_are_open and "events" not in self.allow_unencrypted:
            return (
                f"events_endpoint={self.events_endpoint!r} needs events_key_file, or whoever"
                f" connects can read users' prompts: make a key with `{MAKE_KEY}`, and give it to"
                " the subscribers too. An ipc:// address needs none. To publish in the clear, add"
                ' "allow_unencrypted": ["events"]'
            )
        return None
