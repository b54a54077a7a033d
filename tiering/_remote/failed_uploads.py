"""The uploads that a failing or slow bucket has cost, which are tried again later."""

from collections import deque
from collections.abc import Callable

from .object_writer import Upload


class FailedUploads:
    """A bounded list of failed uploads. It keeps no KV, and forgets the oldest when it is full."""

    def __init__(self, most_uploads: int, most_blocks: int) -> None:
        self._most_uploads = most_uploads
        self._most_blocks = most_blocks
        self._uploads: deque[Upload] = deque()
        self._blocks = 0
        self._forgotten_blocks = 0

    def __bool__(self) -> bool:
        return bool(self._uploads)

    def add(self, upload: Upload) -> None:
        self._uploads.append(upload)
        self._blocks += upload.blocks
        while len(self._uploads) > self._most_uploads or self._blocks > self._most_blocks:
            oldest = self._uploads.popleft()
            self._blocks -= oldest.blocks
            self._forgotten_blocks += oldest.blocks

    def discard(self, is_unwanted: Callable[[Upload], bool]) -> None:
        self._uploads = deque(upload for upload in self._uploads if not is_unwanted(upload))
        self._blocks = sum(upload.blocks for upload in self._uploads)

    def take(self) -> tuple[list[Upload], int]:
        """Take all the uploads, and the number of blocks forgotten since the last call."""
        taken = list(self._uploads), self._forgotten_blocks
        self._uploads.clear()
        self._blocks = 0
        self._forgotten_blocks = 0
        return taken
