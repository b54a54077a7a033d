"""Objects' paths, FINGERPRINT/KEY/TENANT/END-KIND-NAME.PIECE.RANK, and the key that hides them.

A large object is cut into *pieces*, and each rank writes its own *part* of each piece. The *stem*
is the path up to NAME, which all parts of one object share.

In this module, a *key* is the bucket's encryption key, unless it is called a block's key.
"""

import hashlib
import re
from pathlib import Path
from typing import Literal, NamedTuple

from ...events._key_file import read_key
from .._config.settings import SetupError

Kind = Literal["checkpoint", "span"]
NO_KEY = "plain"
"""The KEY of objects that were written without one."""
STEM = (
    r"(?P<fingerprint>[0-9a-f]{24})/(?P<key>plain|[0-9a-f]{16})/[0-9a-f]{16}/"
    r"[0-9]{1,9}-(?:checkpoint|span)-[0-9a-f]{32}"
)
PATH = re.compile(rf"(?P<stem>{STEM})\.(?P<piece>[0-9]{{1,5}})\.(?P<rank>[0-9]{{1,5}})")
"""Matches a part's path. Whatever does not match is not an object of kvtier's."""
FIRST_PART = "0.0"
"""Rank 0's part of piece 0 is written last and deleted first, so it stands for the whole object."""

_FOLDER_NAME_BYTES = 8
_OBJECT_NAME_BYTES = 16
_TENANT_BYTES = 8
_SHORT_TENANT_BYTES = 4
OWNER_BYTES = 8


class Key(NamedTuple):
    """A bucket's key. Without a secret, objects are not encrypted and names are plain hashes."""

    secret: bytes = b""

    @classmethod
    def read(cls, path: Path | None, setting: str = "remote_key_file") -> "Key":
        """The key in a key file. Raises `SetupError`, which never shows what the file holds."""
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
        """The name of this key's folder, which reveals nothing of the secret."""
        if not self.secret:
            return NO_KEY
        return self.derive("key", b"", _FOLDER_NAME_BYTES).hex()

    def derive(self, purpose: str, content: bytes, size: int) -> bytes:
        """A keyed hash of `size` bytes. Hashes for different purposes are unrelated."""
        state = hashlib.blake2b(content, digest_size=size, key=self.secret, person=purpose.encode())
        return state.digest()

    def tenant_folder(self, fingerprint: str, tenant: int) -> str:
        """The folder's name has only the first 31 bits of a tenant, so two tenants can share it."""
        short = tenant >> 32 or min(tenant, 1)
        hidden = self.derive("tenant", short.to_bytes(_SHORT_TENANT_BYTES), _FOLDER_NAME_BYTES)
        return f"{fingerprint}/{self.name}/{hidden.hex()}"

    def owner_mark(self, tenant: int) -> bytes:
        """What tells a tenant's objects from those of any other in the same folder."""
        return self.derive("owner", tenant.to_bytes(_TENANT_BYTES), OWNER_BYTES)

    def stem(self, folder: str, kind: Kind, end: int, last_block: bytes) -> str:
        """An object's stem. The last block's key hashes its whole prefix, so it names them all."""
        hidden = self.derive(kind, last_block, _OBJECT_NAME_BYTES)
        return f"{folder}/{end}-{kind}-{hidden.hex()}"


def stem_of(path: str) -> str:
    stem, _, _ = path.partition(".")
    return stem


def end_of(path: str) -> int:
    """The token at which a part's object ends."""
    end, _, _ = last_name(path).partition("-")
    return int(end)


def last_name(folder: str) -> str:
    """A folder's own name, without its parents."""
    return folder.rpartition("/")[-1]
