"""The remote tier's settings."""

import re
from typing import Annotated

from pydantic import BaseModel, BeforeValidator

from .._config.values import Access, KeyFile, Size

# No name in the prefix may be "." or "..".
_BUCKET_URL = r"(s3|gs|az)://[a-z0-9][a-z0-9._-]*(/(?!\.\.?(/|$))[\w.=+-]+)*"
_FOLDER_URL = r"file://(/[^/\0]+)+"
_URL = re.compile(f"{_BUCKET_URL}|{_FOLDER_URL}", re.ASCII)


def parse_url(given: object) -> str:
    """A `remote_url` in its usual form. Raises `ValueError`, which repeats no credentials."""
    url = given.strip().rstrip("/") if isinstance(given, str) else ""
    if re.search(r"[@?#]", url):
        raise ValueError("give only the address: credentials come from the environment")
    if not _URL.fullmatch(url):
        raise ValueError("write s3://bucket/prefix, gs://..., az://... or file:///full/path")
    return url


class RemoteSettings(BaseModel):
    remote_url: Annotated[str, BeforeValidator(parse_url)] | None = None
    remote_size: Size | None = None
    remote_mode: Access = "read-write"
    remote_key_file: KeyFile | None = None

    @property
    def reads_remote(self) -> bool:
        return bool(self.remote_url) and self.remote_mode != "write-only"

    @property
    def writes_remote(self) -> bool:
        return bool(self.remote_url) and self.remote_mode != "read-only"
