"""How a block is named: a 32-byte chained hash of its prefix, then its cache group's number."""

KEY_BYTES = 36
SHORT_HASH_AT = 24  # The hash's last 8 bytes, which are the only ones that every algorithm fills.
MOST_GROUPS = 256


def make_key(digest: bytes, group: int) -> bytes:
    return digest.rjust(32, b"\0") + group.to_bytes(4, "big")
