"""Objects' paths: FINGERPRINT/KEY/TENANT/END-KIND-NAME.PIECE.RANK, and the key that hides them."""

import hashlib
import re
from pathlib import Path
from typing import Literal, NamedTuple

from ...events._key_file import read_key
from .._config.settings import SetupError

Kind = Literal["checkpoint", "span"]
NO_KEY = "plain"
PATH = re.compile(
    r"(?P<stem>(?P<fingerprint>[0-9a-f]{24})/(?P<key>plain|[0-9a-f]{16})/[0-9a-f]{16}/"
    r"(?P<end>\d{1,9})-(?P<kind>checkpoint|span)-[0-9a-f]{32})\.(?P<part>\d{1,5}\.\d{1,5})"
)
"""Nothing else in the folder is an object of kvtier's. A *stem* names all parts of one object."""
FIRST_PART = "0.0"
"""It is written last and deleted first, so that it stands for all of them."""


class Key(NamedTuple):
    secret: bytes = b""

    @classmethod
    def read(cls, path: Path | None, setting: str = "remote_key_file") -> "Key":
        """Raises `SetupError`, which never shows what the file holds."""
        if path is None:
            return cls()
        try:
            return cls(read_key(path, setting))
        except ValueError as error:
            raise SetupError(f"kvtier: {error}") from None

    def __repr__(self) -> str:
        return f"Key({self.name})"

    @property
    def name(self) -> str:
        return self.derive("key", b"", 8).hex() if self.secret else NO_KEY

    def derive(self, purpose: str, content: bytes, size: int) -> bytes:
        terms = {"key": self.secret, "person": purpose.encode()}
        return hashlib.blake2b(content, digest_size=size, **terms).digest()  # type: ignore[arg-type]

    def tenant_folder(self, fingerprint: str, tenant: int) -> str:
        return f"{fingerprint}/{self.name}/{self.derive('tenant', tenant.to_bytes(4), 8).hex()}"

    def stem(self, folder: str, kind: Kind, end: int, last_block: bytes) -> str:
        """A block's key is a hash of its whole prefix, so the last one names all the content."""
        return f"{folder}/{end}-{kind}-{self.derive(kind, last_block, 16).hex()}"
