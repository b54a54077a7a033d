"""Records in Mooncake's format, which give an id for each block in place of text."""

import reprlib
import sys

from xxhash import xxh3_64_intdigest

from .records import Fields, duration_of, finish_reason_of, required, token_count
from .trace import Request, chain

_DEFAULT_BLOCK_SIZE = 512  # Mooncake's own.


class HashFormat:
    """Reads records with `hash_ids`. `first` is the file's first record."""

    tokenizer = None  # Such a trace has no text.

    def __init__(self, first: Fields, block_size: int | None) -> None:
        own = token_count(first, "block_size") if "block_size" in first else None
        if own and block_size and own != block_size:
            raise ValueError(f"the trace has blocks of {own} tokens, so leave out --block-size")
        self.block_size = own or block_size or _DEFAULT_BLOCK_SIZE
        # Alibaba's Bailian traces add this field to Mooncake's, and count in seconds.
        self.usual_unit = "s" if "parent_chat_id" in first else "ms"

    def timestamp(self, fields: Fields) -> object:
        return fields.get("timestamp")

    def requests(self, fields: Fields) -> list[Request]:
        tokens = token_count(fields, "input_length")
        size = self.block_size
        output = token_count(fields, "output_length") if "output_length" in fields else 0
        ids = _ids(fields, "hash_ids")
        full_blocks = tokens // size
        all_blocks = -(-tokens // size)  # A last block that is not full may have an id, or not.
        if not full_blocks <= len(ids) <= all_blocks:
            raise ValueError(
                f"{len(ids)} hash_ids do not cover an input_length of {tokens} in blocks of"
                f" {size}; if the trace has another block size, give it with --block-size"
            )
        ids = ids[:full_blocks]
        if "output_hash_ids" in fields:
            ids += _ids(fields, "output_hash_ids")
            if len(ids) * size > tokens + output:
                raise ValueError(f"output_hash_ids has more blocks than {output} tokens fill")
        tenant = _id(fields["tenant"]) if "tenant" in fields else None
        hashes = chain(ids, xxh3_64_intdigest(ascii(tenant).encode()) if tenant else 0)
        request = Request(
            time=0.0,
            input_tokens=tokens,
            output_tokens=output,
            hashes=hashes[:full_blocks],
            duration=duration_of(fields),
            finish_reason=finish_reason_of(fields),
            ending=token_count(fields, "ending") if "ending" in fields else None,
            tenant=tenant and sys.intern(tenant),
            answer_hashes=hashes[full_blocks:],
        )
        return [request]


def _ids(fields: Fields, name: str) -> list[str]:
    ids = required(fields, name)
    if not isinstance(ids, list) or not all(type(i) in (int, str, float) for i in ids):
        raise ValueError(f"{name} must be a list of numbers or strings, not {reprlib.repr(ids)}")
    return list(map(_id, ids))


def _id(given: object) -> str:
    """An id in one spelling, since exports write the same one as 7, 7.0 or "7"."""
    if isinstance(given, float) and given.is_integer():
        return str(int(given))
    return str(given)
