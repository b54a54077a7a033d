"""The disk tier's settings."""

from typing import Annotated, Literal, get_args

from pydantic import BaseModel, BeforeValidator

from .._config.sizes import parse_size
from .._config.values import Access, Folders, Size, one_of

_Flush = Literal["ray", "thread"]


def _daily_size(given: object) -> int:
    return parse_size(given.strip().removesuffix("/day") if isinstance(given, str) else given)


class DiskSettings(BaseModel):
    disk_path: Folders = ()
    disk_size: Size | None = None
    disk_mode: Access = "read-write"
    disk_write_limit: Annotated[int, BeforeValidator(_daily_size)] | None = None
    flush: Annotated[_Flush, one_of(*get_args(_Flush))] = "ray"

    @property
    def reads_disk(self) -> bool:
        return bool(self.disk_path) and self.disk_mode != "write-only"

    @property
    def writes_disk(self) -> bool:
        return bool(self.disk_path) and self.disk_mode != "read-only"
