"""Fetches engines' finished requests, and writes them as a trace."""

import hashlib
import json
import secrets
import sys
import tempfile
import threading
import time
from collections.abc import Sequence
from typing import Any, TextIO

import msgspec

from ...tiering._policy.endings import BUCKETS
from ...tiering._usage.recordings import LEASE_SECONDS, Fetched, Record
from .._engines import RunningEngine, Unanswered, ask_each
from .._terminal import plural

_PAUSE_SECONDS = 0.5
_HASH_BYTES = 8
_TENANT_BYTES = 6


class Recording:
    """One run of the command.

    Every hash is hashed again with a random secret key before it is written. The key is never
    saved, so nobody can check a guess of a prompt or a salt against the trace.
    """

    def __init__(self, engines: Sequence[RunningEngine]) -> None:
        self.problems: list[str] = []
        self._engines = list(engines)
        self._name = secrets.token_hex(8)
        self._key = secrets.token_bytes(32)
        self._block_size: int | None = None
        # Requests come as they end, and are written by their arrival. Meanwhile their lines wait in
        # a file with no name, so that a long recording takes little memory.
        self._spool = tempfile.TemporaryFile()  # noqa: SIM115 - `write` closes it
        self._places: list[tuple[float, int]] = []  # Each line's time of arrival, and its offset.

    def run(self, seconds: float, stop: threading.Event) -> None:
        self._fetch(is_first=True)
        end = time.monotonic() + seconds
        if self._engines:
            print(f"Recording {plural(len(self._engines), 'engine')}", file=sys.stderr, flush=True)
        while self._engines and (left := end - time.monotonic()) > 0:
            if stop.wait(min(left, _PAUSE_SECONDS)):
                break
            self._fetch()
        self._fetch(is_last=True)

    def write(self, output: TextIO) -> int:
        """Write the trace in order of arrival, and give the number of requests in it."""
        self._places.sort()
        with self._spool:
            for arrived, offset in self._places:
                self._spool.seek(offset)
                timestamp = round(1000 * (arrived - self._places[0][0]))
                fields = {"timestamp": timestamp} | json.loads(self._spool.readline())
                print(json.dumps(fields, separators=(",", ":")), file=output)
        return len(self._places)

    def _fetch(self, is_first: bool = False, is_last: bool = False) -> None:
        engines = list(self._engines)
        answers = ask_each(engines, LEASE_SECONDS / 2, Fetched, "record", self._name, is_last)
        for engine, answer in zip(engines, answers, strict=True):
            if isinstance(answer, Unanswered):
                self._leave_out(engine, answer.why)
            elif answer.block_size != (self._block_size or answer.block_size):
                self._leave_out(engine, "its blocks have another size than the first engine's")
            else:
                self._block_size = answer.block_size
                self._keep(engine, answer, has_lapsed=answer.is_first and not is_first)

    def _leave_out(self, engine: RunningEngine, why: str) -> None:
        self._engines.remove(engine)
        self.problems.append(f"{engine.name} is not recorded to the end: {why}")

    def _keep(self, engine: RunningEngine, fetched: Fetched, has_lapsed: bool) -> None:
        if has_lapsed:
            self.problems.append(f"{engine.name} was not asked in time, so the trace has a gap")
        if fetched.dropped:
            lost = plural(fetched.dropped, "request")
            self.problems.append(f"{engine.name} had no room for {lost} between two fetches")
        for record in fetched.records:
            line = msgspec.json.encode(self._fields(record, fetched.block_size)) + b"\n"
            offset = self._spool.tell()
            self._spool.write(line)
            self._places.append((record.arrived, offset))

    def _fields(self, record: Record, block_size: int) -> dict[str, Any]:
        starts = range(0, len(record.hashes), _HASH_BYTES)
        ids = [self._keyed(record.hashes[at : at + _HASH_BYTES]).hex() for at in starts]
        in_prompt = record.prompt_tokens // block_size
        tenant = self._keyed(record.tenant.to_bytes(_HASH_BYTES))[:_TENANT_BYTES].hex()
        return {
            "input_length": record.prompt_tokens,
            "output_length": record.output_tokens,
            "duration_ms": round(1000 * record.seconds),
            "finish_reason": record.finish_reason,
            # `ending` stands for the answer's last tokens. It is cut down to the few values that
            # the eviction policy tells apart (`_policy/endings.py`), so many endings share each.
            "ending": self._keyed(record.ending.to_bytes(_HASH_BYTES))[0] % (BUCKETS // 2),
            "tenant": tenant if record.tenant else None,
            "block_size": block_size,
            "hash_ids": ids[:in_prompt],
            "output_hash_ids": ids[in_prompt:],
        }

    def _keyed(self, value: bytes) -> bytes:
        return hashlib.blake2b(value, digest_size=_HASH_BYTES, key=self._key).digest()
