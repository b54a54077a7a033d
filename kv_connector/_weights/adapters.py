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

_DIGEST_BYTES = 16


class Adapter(NamedTuple):
    path: str
    fused: bool = False  # vLLM's `is_3d_lora_weight`, which reads the same files another way.


class Loaded(NamedTuple):
    """A worker has read this adapter, and will use it for every request with this number."""

    number: int
    raw_path: bytes  # msgpack takes only UTF-8 as text, and a path need not be.
    fused: bool
    from_files: bool  # False if the weights did not come from the files at that path.
    digest: bytes | None = None  # Of the worker's own folder, if that can be on another machine.

    @property
    def path(self) -> str:
        return self.raw_path.decode(errors="surrogatepass")


class _FolderDigest(NamedTuple):
    digest: bytes
    by_content: bool  # If not, the digest is random, and no later run will have it.


class Adapters:
    """Gives each adapter a digest, and knows when an adapter's KV must not be stored.

    vLLM's hashes cover an adapter's name and path, but its workers hold the weights by number, and
    read them whenever they need to. Once a path may have meant other weights, it is distrusted
    until a restart, since their KV can stay on the device and be built upon.

    This object is in the scheduler's process. Only `loaded`, `vet` and the threads look at files.
    """

    def __init__(
        self, threads: ThreadPool, digests: Digests, engine_started: float, has_first_store: bool
    ) -> None:
        """Files that are older than `engine_started` are identified by their content.

        `has_first_store` says that the engine uses a store that kvtier's first release wrote. That
        release could store one adapter's KV under another's digest. So such an engine alters its
        adapters' digests, and finds none of the adapter blocks that the first release stored.
        """
        self._suffix = b"second" if has_first_store else b""
        self._threads = threads
        self._digests = digests
        self._started = engine_started
        self._versions: dict[str, list[Version]] = {}  # By path: its files when first seen.
        self._folders: dict[str, _FolderDigest] = {}  # By path.
        self._checks: dict[Adapter, Future[bytes | None]] = {}
        self._loaded: dict[int, Adapter] = {}  # By the number that the workers hold it under.
        self._elsewhere: dict[str, bytes] = {}  # By path: the digest of the workers' own copy.
        self._distrusted: set[str] = set()  # Paths.

    def check(self, adapter: Adapter) -> Future[bytes | None]:
        """The adapter's digest, or None if there is no telling which weights the engine has."""
        check = self._checks.get(adapter)
        if check is None or check.done():
            # On the device, the two ways to read one path have the same hashes.
            if adapter._replace(fused=not adapter.fused) in self._checks:
                self._distrusted.add(adapter.path)
            check = self._threads.submit(partial(self._digest, adapter))
            self._checks[adapter] = check
        return check

    def last_known(self, adapter: Adapter) -> bytes | None:
        """The digest from an earlier check, if there is one to trust. No file is looked at."""
        folder = self._folders.get(adapter.path)
        if folder is None or adapter.path in self._distrusted:
            return None
        suffix = self._suffix
        if adapter.fused:
            suffix += b"fused"
        if not suffix:
            return folder.digest
        return xxh3_128(folder.digest + suffix).digest()

    def loaded(self, load: Loaded) -> None:
        """Take in a worker's report of a load, and distrust any path that it puts in doubt."""
        adapter = Adapter(load.path, load.fused)
        displaced = self._loaded.get(load.number, adapter)
        self._loaded[load.number] = adapter
        if displaced != adapter:
            self._distrusted.add(displaced.path)
        if not load.from_files or not self._locate_unchanged(load.path):
            self._distrusted.add(load.path)
        if load.digest:
            first_digest = self._elsewhere.setdefault(load.path, load.digest)
            if load.digest != first_digest:
                self._distrusted.add(load.path)

    def computed_with(self, number: int, adapter: Adapter) -> bool:
        """Whether the steps that have run for this number and adapter had its weights."""
        path = adapter.path
        if self._loaded.get(number, adapter) != adapter:
            self._distrusted.add(path)
        here = self._folders.get(path)
        elsewhere = self._elsewhere.get(path)
        if here and here.by_content and elsewhere not in (None, here.digest):
            self._distrusted.add(path)
        return path not in self._distrusted

    def vet(self, extras: bytes) -> bool:
        """Whether a chain found on disk was made with the adapter that is at its path now."""
        for key in unpack_extras(extras):
            if key[0] != "adapter":
                continue
            _tag, _name, path, digest = key
            unfused = self._digest(Adapter(path))
            fused = self.last_known(Adapter(path, fused=True))
            if digest not in (unfused, fused):
                return False
        return True

    def _digest(self, adapter: Adapter) -> bytes | None:
        """Look at the adapter's files, and hash them if that has not been done. It can be slow."""
        name = adapter.path
        try:
            path = self._locate_unchanged(name)
            if path and name not in self._folders:
                self._folders.setdefault(name, self._digest_folder(path))
                path = self._locate_unchanged(name)  # The files can change while they are hashed.
        except OSError:
            return None
        return self.last_known(adapter) if path else None

    def _digest_folder(self, path: Path) -> _FolderDigest:
        # If files have changed since the engine started, it may have loaded them before the change.
        # A random digest keeps their KV from being found after this engine has stopped.
        if last_change(path) >= self._started and not hub_commit(path):
            return _FolderDigest(secrets.token_bytes(_DIGEST_BYTES), by_content=False)
        return _FolderDigest(digest_folder(path, self._digests), by_content=True)

    def _locate_unchanged(self, name: str) -> Path | None:
        """An adapter's folder, or None if it cannot be read, has changed or is distrusted."""
        try:
            path = locate(name)
            versions = list(map(Version.of, weight_files(path))) if path else []
        except OSError:
            return None
        if not versions:
            return None
        first_versions = self._versions.setdefault(name, versions)
        if versions != first_versions:
            self._distrusted.add(name)
        return None if name in self._distrusted else path
