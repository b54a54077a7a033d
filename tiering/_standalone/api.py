"""`TieredStore`: the tiers for scripts and other engines."""

import asyncio
import contextlib
import weakref
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, Self

import numpy as np

from .._board.verdict import amounts_or_raise
from .._config.settings import SetupError
from .._ledger.origins import named_tenant
from .._ledger.retention import parse_retention
from .._registry import parse_settings
from .._scheduler.request import RequestState
from .arrays import ArrayShape, Words, dtype_name
from .session import Session, Tokens

_CLOSE_SECONDS = 60.0
_READ_ATTEMPTS = 2  # After a failed read, a shorter prefix may still be there.


class Held:
    """A prefix that cannot be evicted until the `with` block that gave it ends."""

    def __init__(self, session: Session, request: RequestState, limit: int) -> None:
        self._session = session
        self._request = request
        self._hit = session.cache.hold(request, limit)

    @property
    def tokens(self) -> int:
        return self._hit.end if self._hit else 0

    def read(self, k: Any, v: Any = None) -> int:
        """Fill the start of the buffers, and give the number of tokens that are right.

        That is `tokens`, unless the disk fails or turns out to be damaged.
        """
        session = self._session
        layout = self._session.layout
        with layout.to_fill(layout.check(k, v, self.tokens, exactly=False)) as buffers:
            for _ in range(_READ_ATTEMPTS):
                hit = self._hit
                if not hit:
                    break
                if session.load(hit, buffers):
                    if not all(source.in_arena for source in hit.segments):
                        # Host memory gets what was read, so that the next read is quick.
                        read = [buffer[:, : hit.end] for buffer in buffers]
                        session.put(self._request, 0, read, must_last=False)
                    return hit.end
                self._hit = session.cache.hold(self._request, hit.end)
                session.cache.release(hit)
        return 0

    async def aread(self, k: Any, v: Any = None) -> int:
        return await _to_the_end(self.read, k, v)

    def _release(self) -> None:
        if self._hit:
            self._session.cache.release(self._hit)
        self._hit = None


class Appender:
    """Stores a sequence as it grows. Tokens short of a whole block wait here for the rest."""

    def __init__(self, session: Session, request: RequestState, tokens: Tokens) -> None:
        self._session = session
        self._tokens = tokens
        self._request: RequestState | None = request
        self._tail: list[Words] = []

    def append(self, tokens: Sequence[int], k: Any, v: Any = None) -> None:
        """Add these tokens, with the KV of just these."""
        if self._request is None:
            raise ValueError("this appender's `with` block has ended")
        layout = self._session.layout
        ids = Tokens.parse(tokens)
        arrays = [layout.words(array) for array in layout.check(k, v, len(ids), exactly=True)]
        if self._tail and self._tail[0].size:
            arrays = [np.concatenate(pair, 1) for pair in zip(self._tail, arrays, strict=True)]
        first = self._tokens.prompt_tokens // layout.block_size
        self._tokens.add(ids)
        self._session.put(self._request, first, arrays)
        whole = arrays[0].shape[1] // layout.block_size * layout.block_size
        self._tail = [array[:, whole:].copy() for array in arrays]


class TieredStore:
    """KV by token prefix, in host memory, on disk and in a bucket. Threads may share it.

    `k` and `v` are numpy arrays or torch tensors, shaped [layers, tokens, heads, head_size]. With
    `values=False` there is only `k`. Only whole blocks are kept. `model` must name the weights
    exactly, as it is all that ties stored blocks to them. A block that is stored with a `salt`
    is found only with it. `settings` are the connector's.
    """

    def __init__(
        self,
        model: str,
        *,
        layers: int,
        heads: int,
        head_size: int,
        dtype: Any,
        block_size: int = 16,
        values: bool = True,
        **settings: Any,
    ) -> None:
        sizes = {"layers": layers, "heads": heads, "head_size": head_size, "block_size": block_size}
        for name, size in sizes.items():
            if not isinstance(size, int | np.integer) or size < 1:
                raise SetupError(f"kvtier: {name}={size!r} must be a positive integer")
        if not isinstance(model, str) or not model:
            raise SetupError(f"kvtier: model={model!r} must be a name for the weights")
        parsed = parse_settings(settings)
        if not parsed.common.host_size:
            raise SetupError("kvtier: host_size=0 leaves a store nowhere to keep blocks")
        for spec in parsed.tiers:
            if refusal := spec.refusal_for_scripts():
                raise SetupError(f"kvtier: {refusal}")
        counts = {name: int(size) for name, size in sizes.items()}
        layout = ArrayShape(dtype=dtype_name(dtype), values=bool(values), **counts)
        self._opened = Session(model, layout, parsed)
        self._close = weakref.finalize(self, self._opened.runtime.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        # The caller's own error must not be replaced. What a flush has lost is in the log too.
        with contextlib.suppress(RuntimeError) if kind else contextlib.nullcontext():
            self.close()

    def insert(
        self,
        tokens: Sequence[int],
        k: Any,
        v: Any = None,
        *,
        priority: int | None = None,
        ttl_s: float | None = None,
        salt: str | None = None,
    ) -> None:
        with self.appender(priority=priority, ttl_s=ttl_s, salt=salt) as sequence:
            sequence.append(tokens, k, v)

    @contextlib.contextmanager
    def appender(
        self,
        prefix: Sequence[int] = (),
        *,
        priority: int | None = None,
        ttl_s: float | None = None,
        salt: str | None = None,
    ) -> Iterator[Appender]:
        """Store a sequence piece by piece. It starts after `prefix`, which is whole blocks."""
        session = self._session
        tokens = Tokens(session.layout.block_size, prefix, salt)
        if tokens.prompt_tokens % session.layout.block_size:
            raise ValueError(f"prefix must be whole blocks of {session.layout.block_size} tokens")
        options = {"priority": priority, "ttl_s": ttl_s}
        _, complaints = parse_retention(options)
        if complaints:
            raise ValueError(complaints[0])
        with self._request(tokens, options) as request:
            # Inserting no blocks makes the ledger hold the prefix for as long as the request.
            session.cache.insert(request, range(0), lambda *_: None, must_last=False)
            appender = Appender(session, request, tokens)
            try:
                yield appender
            finally:
                appender._request = None

    def lookup(self, tokens: Sequence[int], *, salt: str | None = None) -> int:
        """The length of the longest stored prefix. It does not count as a use."""
        cache = self._session.cache
        prompt = Tokens(self._session.layout.block_size, tokens, salt)
        request = cache.open_request(prompt, None, salt)
        if hit := cache.hold(request, prompt.prompt_tokens, is_use=False):
            cache.release(hit)
        return hit.end if hit else 0

    async def alookup(self, tokens: Sequence[int], *, salt: str | None = None) -> int:
        return await asyncio.to_thread(self.lookup, tokens, salt=salt)

    @contextlib.contextmanager
    def hold(self, tokens: Sequence[int], *, salt: str | None = None) -> Iterator[Held]:
        prompt = Tokens(self._session.layout.block_size, tokens, salt)
        with self._request(prompt) as request:
            request.only_reads = True
            held = Held(self._session, request, prompt.prompt_tokens)
            try:
                yield held
            finally:
                held._release()

    def read(self, tokens: Sequence[int], k: Any, v: Any = None, *, salt: str | None = None) -> int:
        """Read the longest stored prefix into the start of the buffers, and give its length."""
        with self.hold(tokens, salt=salt) as held:
            return held.read(k, v)

    async def aread(
        self, tokens: Sequence[int], k: Any, v: Any = None, *, salt: str | None = None
    ) -> int:
        return await _to_the_end(partial(self.read, salt=salt), tokens, k, v)

    def flush(self, timeout: float = 600.0) -> bool:
        """Wait for the disk and the bucket. True if each got every block since the last flush.

        Otherwise the log says how many blocks were left out, and why.
        """
        return self._session.cache.flush(timeout).is_whole

    def purge(self, salt: str, timeout: float = 600.0) -> dict[str, int]:
        """Erase all blocks with this salt, as `kvtier purge` does. It waits for any that are held.

        Returns how much was erased in each place. Raises `RuntimeError` if some blocks may be left,
        and `LookupError` if there were none.
        """
        return amounts_or_raise(self._session.cache.purge(named_tenant(salt), timeout), salt)

    def counts(self) -> dict[str, int]:
        """Running totals, named as the metrics are: `hit_tokens:disk`, `faults:checksum`."""
        return {name.rstrip(":"): total for name, total in self._session.manager.totals().items()}

    def close(self) -> None:
        """Flush, if there is a tier to write to, and let go of the memory and the shard.

        Raises `RuntimeError` if a fault, a deadline or a write limit has cost blocks since the last
        flush. The store is closed even then.
        """
        try:
            if self._close.alive and self._opened.cache.has_sinks:
                flushed = self._opened.cache.flush(_CLOSE_SECONDS, awaits_allowance=False)
                if flushed.failures:
                    raise RuntimeError(f"kvtier: not all is stored: {'; '.join(flushed.failures)}")
        finally:
            self._close()

    @property
    def _session(self) -> Session:
        if not self._close.alive:
            raise ValueError("the store is closed")
        return self._opened

    @contextlib.contextmanager
    def _request(self, tokens: Tokens, options: object = None) -> Iterator[RequestState]:
        cache = self._session.cache
        request = cache.open_request(tokens, options, tokens.salt)
        try:
            yield request
        finally:
            cache.close_request(request)


async def _to_the_end(read: Any, *args: Any) -> int:
    """Run a read on a thread. If the caller is cancelled, wait for the read to end first.

    Otherwise the read could write to the caller's buffers after the cancellation.
    """
    task = asyncio.ensure_future(asyncio.to_thread(read, *args))
    try:
        return int(await asyncio.shield(task))
    except asyncio.CancelledError:
        await asyncio.wait([task])
        raise
