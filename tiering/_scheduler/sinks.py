"""All the tiers that store blocks, as one."""

from collections.abc import Sequence

from .._ledger.ledger import TrackedRequest
from .request import RequestState
from .tier import Tier


class Sinks:
    """Offers new blocks and finished requests to every tier that stores. The lock guards it."""

    def __init__(self, tiers: Sequence[Tier]) -> None:
        self.writers = [tier.writer for tier in tiers if tier.writer]
        self.request_sinks = [tier.request_sink for tier in tiers if tier.request_sink]
        self._has_limit = any(writer.limited for writer in self.writers)

    def __bool__(self) -> bool:
        return bool(self.writers or self.request_sinks)

    @property
    def has_work(self) -> bool:
        if any(writer.waiting or writer.writing for writer in self.writers):
            return True
        return any(sink.queued for sink in self.request_sinks)

    def offer_rows(self, request: RequestState, rows: list[int]) -> None:
        """Queue a running request's rows, which are new on the device, for the sinks to write."""
        for writer in self.writers:
            if not writer.limited:
                writer.add(rows)
        # A sink with a write limit gets the rows only when the request ends, because the policy
        # cannot rank them before that.
        if self._has_limit:
            request.unwritten += rows

    def offer_finished(self, request: RequestState, tracked: TrackedRequest) -> None:
        """Queue a finished request's unwritten blocks, now that the policy has valued them."""
        for writer in self.writers:
            if writer.limited:
                writer.add(request.unwritten)
            writer.add_finished(tracked)

    def wanted(self, rows: list[int]) -> list[int]:
        """The rows among `rows` that some sink may still have to write."""
        if any(sink.queued for sink in self.request_sinks):
            return rows  # Such a sink does not know its blocks by row.
        lacking = {row for writer in self.writers for row in writer.sink.lacking(rows)}
        return [row for row in rows if row in lacking]
