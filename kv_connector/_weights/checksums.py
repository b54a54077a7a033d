"""Checksums and samples of tensors, made where the tensors are, with no large temporary.

A *sample* is a few bytes of a tensor, which are far cheaper to compare than its checksum.
"""

from collections.abc import Sequence

import torch
from xxhash import xxh3_64_intdigest

_WORD_BYTES = 8
_LINE_WORDS = 4096
_SAMPLE_BYTES = 256


def raw_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """The memory that a tensor spans, whatever its type and strides. Empty for one with none."""
    if tensor.is_meta or not tensor.numel():
        return torch.empty(0, dtype=torch.uint8)
    axes = zip(tensor.shape, tensor.stride(), strict=True)
    elements = 1 + sum((size - 1) * stride for size, stride in axes)
    start = int(tensor.storage_offset()) * tensor.element_size()
    storage = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())
    return storage[start : start + elements * tensor.element_size()]


def checksums(tensor: torch.Tensor, parts: int = 1) -> list[int]:
    """A checksum for each of `parts` equal parts of a tensor's memory. It waits for the device."""
    raw = raw_bytes(tensor)
    if not len(raw):
        return []
    if parts > 1:
        summaries = _summarise(raw.view(parts, -1))
    else:
        word_bytes = len(raw) - len(raw) % _WORD_BYTES
        words = raw[:word_bytes].view(1, word_bytes)
        rest = raw[None, word_bytes:]
        summaries = torch.cat([_summarise(words), rest], dim=1)
    return [xxh3_64_intdigest(row.tobytes()) for row in summaries.cpu().numpy()]


def sample(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    """Some bytes from the middle of each tensor, which are all on one device. It does not wait."""
    with torch.inference_mode():
        pieces = [_middle(tensor) for tensor in tensors if tensor.numel()]
    return torch.cat(pieces) if pieces else torch.empty(0, dtype=torch.uint8)


def _middle(tensor: torch.Tensor) -> torch.Tensor:
    """Up to `_SAMPLE_BYTES` from the middle of a tensor.

    This runs on the model's thread, so the usual case makes as few views as it can.
    """
    if not tensor.is_contiguous():
        tensor = raw_bytes(tensor)
    elements = tensor.numel()
    start = elements // 2
    count = min(_SAMPLE_BYTES // tensor.element_size(), elements - start)
    return tensor.as_strided((count,), (1,), tensor.storage_offset() + start).view(torch.uint8)


def _summarise(parts: torch.Tensor) -> torch.Tensor:
    """Lay each part out as lines of words, and give the sums of its lines and of its columns.

    A device adds at the speed of its memory. One sum alone would miss values that change places.
    """
    part_bytes = parts.shape[1]
    summed = part_bytes - part_bytes % (_LINE_WORDS * _WORD_BYTES)
    is_aligned = part_bytes % _WORD_BYTES == 0 and parts.storage_offset() % _WORD_BYTES == 0
    if not summed or not is_aligned:  # The caller then hashes the bytes themselves.
        return parts
    lines = parts[:, :summed].view(torch.int64).unflatten(1, (-1, _LINE_WORDS))
    sums = torch.cat([lines.sum(dim=2), lines.sum(dim=1)], dim=1)
    return torch.cat([sums.view(torch.uint8), parts[:, summed:]], dim=1)
