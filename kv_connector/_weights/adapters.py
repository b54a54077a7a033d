"""Which weights each LoRA adapter of an engine has."""

import secrets
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import NamedTuple

from xxhash import xxh3_128

from ...tiering._ledger import unpack_extras
from ...tiering._runtime import ThreadPool
from .digests import Digests, Version
from .folders import digest_folder, hub_commit, last_change, locate, weight_files


class Adapter(NamedTuple):
    path: str
    fused: bool = False  # vLLM's `is_3d_lora_weight`, which reads the same files another way.


class Loaded(NamedTuple):
    """A worker has read this adapter, and will use it for every request with this number."""

    number: int
    raw_path: bytes  # msgpack takes only UTF-8 as text, and a path need not be.
    fused: bool
    from_files: bool
    digest: bytes | None = None  # Of its folder there, if that can be on another machine.

    @property
    def path(self) -> str:
        return self.raw_path.decode(errors="surrogatepass")


class _Folder(NamedTuple):
    digest: bytes
    by_content: bool  # Or else it is random.


class Adapters:
    """vLLM's hashes cover an adapter's name and path, but its workers hold the weights by number,
    and read them whenever they need to. Once a path may have meant other weights, it is distrusted
    until a restart, since their KV can stay on the device and be built upon.

    It is in the scheduler's process. Only `loaded`, `vet` and the threads look at files.
    """

    def __init__(
        self, threads: ThreadPool, digests: Digests, engine_started: float, has_first_store: bool
    ) -> None:
        """Files that are older than `engine_started` count by their content.

        The first release could store one adapter's KV under another's digest. So an engine that
        has such a store gives its adapters other digests, and finds none of those chains.
        """
        self._suffix = b"second" if has_first_store else b""
        self._threads = threads
        self._digests = digests
        self._started = engine_started
        self._versions: dict[str, list[Version]] = {}
        self._folders: dict[str, _Folder] = {}
        self._checks: dict[Adapter, Future[bytes | None]] = {}
        self._loaded: dict[int, Adapter] = {}
        self._elsewhere: dict[str, bytes] = {}
        self._distrusted: set[str] = set()

    def check(self, adapter: Adapter) -> Future[bytes | None]:
        """The adapter's digest, or None if there is no telling which weights the engine has."""
        check = self._checks.get(adapter)
        if check is None or check.done():
            # On the device, the two ways to read one path have the same hashes.
            if adapter._replace(fused=not adapter.fused) in self._checks:
                self._distrusted.add(adapter.path)
            check = self._checks[adapter] = self._threads.submit(partial(self._digest, adapter))
        return check

    def last_known(self, adapter: Adapter) -> bytes | None:
        folder = self._folders.get(adapter.path)
        if folder is None or adapter.path in self._distrusted:
            return None
        suffix = self._suffix + (b"fused" if adapter.fused else b"")
        return xxh3_128(folder.digest + suffix).digest() if suffix else folder.digest

    def loaded(self, load: Loaded) -> None:
        adapter = Adapter(load.path, load.fused)
        displaced = self._loaded.get(load.number, adapter)
        self._loaded[load.number] = adapter
        if displaced != adapter:
            self._distrusted.add(displaced.path)
        if not load.from_files or not self._unchanged(load.path):
            self._distrusted.add(load.path)
        if load.digest and self._elsewhere.setdefault(load.path, load.digest) != load.digest:
            self._distrusted.add(load.path)

    def computed_with(self, number: int, adapter: Adapter) -> bool:
        """Whether the steps that have run for this number and adapter had its weights."""
        path = adapter.path
        here = self._folders.get(adapter.path)
        other_copy = (
            here and here.by_content and self._elsewhere.get(path) not in (None, here.digest)
        )
        if self._loaded.get(number, adapter) != adapter or other_copy:
            self._distrusted.add(path)
        return path not in self._distrusted

    def vet(self, extras: bytes) -> bool:
        """Whether a chain found on disk was made with the adapter that is at its path now."""
        return all(
            digest in (self._digest(Adapter(path)), self.last_known(Adapter(path, fused=True)))
            for _, _, path, digest in (key for key in unpack_extras(extras) if key[0] == "adapter")
        )

    def _digest(self, adapter: Adapter) -> bytes | None:
        name = adapter.path
        try:
            if (path := self._unchanged(name)) and name not in self._folders:
                # The engine may have loaded newer files before their last change, so what comes of
                # them is good only until it stops.
                fresh = last_change(path) >= self._started and not hub_commit(path)
                digest = secrets.token_bytes(16) if fresh else digest_folder(path, self._digests)
                self._folders.setdefault(name, _Folder(digest, not fresh))
                path = self._unchanged(name)
        except OSError:
            return None
        return self.last_known(adapter) if path else None

    def _unchanged(self, name: str) -> Path | None:
        try:
            path = locate(name)
            versions = list(map(Version.of, weight_files(path))) if path else []
        except OSError:
            return None
        if versions and self._versions.setdefault(name, versions) != versions:
            self._distrusted.add(name)
        return path if versions and name not in self._distrusted else None
