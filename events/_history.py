"""The recent batches that an engine keeps for replay."""

from ._wire import BATCH_BYTES

ENTRY_BYTES = 128  # What Python adds to the size of each payload that is kept in a dict.
_MAX_REPLAY_BATCHES = 1024


class History:
    """Numbers the batches, and keeps the latest up to a size. The publisher's thread owns it."""

    def __init__(self, max_bytes: int) -> None:
        self.first_seq = 0  # The oldest batch that is kept.
        self.next_seq = 0
        self._payloads: dict[int, bytes] = {}
        self._bytes = 0
        self._max_bytes = max_bytes

    def append(self, payload: bytes) -> int:
        """Keep a new batch, and return its sequence number."""
        seq = self.next_seq
        self.next_seq += 1
        self._payloads[seq] = payload
        self._bytes += len(payload) + ENTRY_BYTES
        while self._bytes > self._max_bytes and self._payloads:
            oldest = self._payloads.pop(self.first_seq)
            self._bytes -= len(oldest) + ENTRY_BYTES
            self.first_seq += 1
        return seq

    def forget(self) -> None:
        """Drop every batch that is kept."""
        self._payloads = {}
        self._bytes = 0
        self.first_seq = self.next_seq

    def skip(self) -> None:
        """Leave a gap in the numbers that only a snapshot can repair."""
        self.next_seq += 1
        self.forget()

    def since(self, seq: int) -> list[bytes]:
        """As many batches from `seq` on as fit one reply. Empty if batch `seq` is not kept."""
        payloads: list[bytes] = []
        size = 0
        while seq in self._payloads and len(payloads) < _MAX_REPLAY_BATCHES and size < BATCH_BYTES:
            payloads.append(self._payloads[seq])
            size += len(self._payloads[seq])
            seq += 1
        return payloads
