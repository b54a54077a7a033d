"""Records in Mooncake's format, which give an id for each block in place of text."""

import reprlib

from .records import Fields, required, token_count
from .trace import Request, chain


class HashFormat:
    tokenizer = None

    def __init__(self, first: Fields, block_size: int | None) -> None:
        self.block_size = block_size or 512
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
        if not tokens // size <= len(ids) <= -(-tokens // size):
            raise ValueError(
                f"{len(ids)} hash_ids do not cover an input_length of {tokens} in blocks of"
                f" {size}; if the trace has another block size, give it with --block-size"
            )
        return [Request(time, tokens, output, chain(map(_id, ids[: tokens // size])))]


def _id(given: int | float | str) -> str:
    """Exports write one id as 7, 7.0 or "7"."""
    return str(int(given) if isinstance(given, float) and given.is_integer() else given)
