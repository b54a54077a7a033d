"""Records in Mooncake's format, which give an id for each block in place of text."""

import reprlib

from .records import Fields, duration_of, finish_reason_of, required, token_count
from .trace import Request, chain

_DEFAULT_BLOCK_SIZE = 512  # Mooncake's own.


class HashFormat:
    """Reads records with `hash_ids`. `first` is the file's first record."""

    tokenizer = None  # Such a trace has no text.

    def __init__(self, first: Fields, block_size: int | None) -> None:
        self.block_size = block_size or _DEFAULT_BLOCK_SIZE
        # Alibaba's Bailian traces add this field to Mooncake's, and count in seconds.
        self.usual_unit = "s" if "parent_chat_id" in first else "ms"

    def timestamp(self, fields: Fields) -> object:
        return fields.get("timestamp")

    def requests(self, fields: Fields, time: float) -> list[Request]:
        tokens = token_count(fields, "input_length")
        size = self.block_size
        output = token_count(fields, "output_length") if "output_length" in fields else 0
        ids = required(fields, "hash_ids")
        if not isinstance(ids, list) or not all(type(i) in (int, str, float) for i in ids):
            found = reprlib.repr(ids)
            raise ValueError(f"hash_ids must be a list of numbers or strings, not {found}")
        full_blocks = tokens // size
        all_blocks = -(-tokens // size)  # A last block that is not full may have an id, or not.
        if not full_blocks <= len(ids) <= all_blocks:
            raise ValueError(
                f"{len(ids)} hash_ids do not cover an input_length of {tokens} in blocks of"
                f" {size}; if the trace has another block size, give it with --block-size"
            )
        hashes = chain(map(_id, ids[:full_blocks]))
        return [
            Request(time, tokens, output, hashes, duration_of(fields), finish_reason_of(fields))
        ]


def _id(given: int | float | str) -> str:
    """An id in one spelling, since exports write the same one as 7, 7.0 or "7"."""
    if isinstance(given, float) and given.is_integer():
        return str(int(given))
    return str(given)
