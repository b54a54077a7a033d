"""The engine's own start-up checks, and warnings about what would start but work badly."""

import contextlib
import socket
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import Literal, NamedTuple
from urllib.parse import urlsplit

from ...events._endpoints import check_endpoint
from ...events._groups import Group
from ...kv_connector._version import require_vllm
from ...tiering._build import staging_for
from ...tiering._config.budget import divide_host
from ...tiering._config.memory import free_memory, require_memory
from ...tiering._config.settings import Settings, SetupError, parse_settings
from ...tiering._config.sizes import format_size
from ...tiering._disk.budget import divide_disk, require_disk
from ...tiering._disk.filesystem import kind_of, try_calls
from ...tiering._disk.folders import folders
from ...tiering._ledger.shape import Shape
from ...tiering._ray.launcher import cluster_address, require_cluster
from ...tiering._worker.arena import whole_pages
from .._terminal import plural
from .parse_flag import find_settings

Level = Literal["ok", "warning", "error"]

_CONNECT_SECONDS = 2.0
_TIGHT_MEMORY = 0.9  # Of the free memory.
_POOR_FILESYSTEMS = {
    "tmpfs": "takes memory, on top of host_size",
    "overlay": "is deleted with the container: mount a volume there",
}


class Finding(NamedTuple):
    level: Level
    subject: str
    message: str


class Checks:
    """Runs every check when made, and holds the findings and each tier's room in tokens."""

    def __init__(self, text: str, token_bytes: int | None, block_size: int, engines: int) -> None:
        self.findings: list[Finding] = []
        self.settings: Settings | None = None
        self.tokens: dict[str, int] = {}
        self._subject, self._engines = "", engines
        with self._checking("settings"):
            self.settings = parse_settings(find_settings(text))
            self._add("ok", "valid")
        with self._checking("vllm"):
            self._add("ok", f"{require_vllm()} is supported")
        if not (settings := self.settings):
            return
        with self._checking("memory"):
            self._memory(settings)
        for root in settings.disk_path:
            with self._checking("disk"):
                self._disk(settings, root)
        with self._checking("events"):
            self._events(settings.events_endpoint)
        if settings.pool or (settings.writes_disk and settings.flush == "ray"):
            with self._checking("ray"):
                self._ray(settings)
        if token_bytes:
            with self._checking("model"):
                self._capacity(settings, token_bytes, block_size)

    @contextlib.contextmanager
    def _checking(self, subject: str) -> Iterator[None]:
        self._subject = subject
        try:
            yield
        except (SetupError, OSError) as error:
            self._add("error", str(error).removeprefix("kvtier: "))

    def _add(self, level: Level, message: str) -> None:
        self.findings.append(Finding(level, self._subject, message))

    def _memory(self, settings: Settings) -> None:
        if not (size := settings.host_size * self._engines):
            self._add("ok", "no host tier")
            return
        require_memory(size)
        free, where = free_memory()
        message = f"host_size takes {format_size(size)} of {format_size(free)} free {where}"
        if size > _TIGHT_MEMORY * free:
            self._add("warning", f"{message}, which leaves little for vLLM itself")
        else:
            self._add("ok", message)

    def _disk(self, settings: Settings, root: Path) -> None:
        share = (settings.disk_size or 0) // len(settings.disk_path)
        for warning in require_disk(root, share if settings.writes_disk else None, self._engines):
            self._add("warning", warning)
        stored = len({folder.fingerprint for folder in folders(root)})
        found = f"; it holds data of {plural(stored, 'fingerprint')}" if stored else ""
        if not settings.writes_disk:
            level: Level = "ok" if stored else "warning"
            self._add(level, f"{root} can be read{found or '; it is empty'}")
            return
        abilities = try_calls(root)
        with_io = ", with direct I/O" if abilities.direct_io else ""
        self._add("ok", f"{root} has room for {format_size(share * self._engines)}{with_io}{found}")
        for lack in abilities.lacks():
            self._add("warning", f"{root} {lack}")
        if (kind := kind_of(root)) in _POOR_FILESYSTEMS:
            self._add("warning", f"{root} is on {kind}, which {_POOR_FILESYSTEMS[kind]}")

    def _events(self, endpoint: str | None) -> None:
        if not endpoint:
            self._add("ok", "off")
            return
        try:
            check_endpoint(endpoint)
        except OSError as error:
            raise SetupError(f"events_endpoint: {error.strerror}") from None
        self._add("ok", f"{endpoint} is free")
        if not endpoint.startswith(("ipc://", "tcp://127.", "tcp://localhost:", "tcp://[::1]")):
            self._add("warning", "whoever can reach that address can read users' prompts")

    def _ray(self, settings: Settings) -> None:
        require_cluster(settings)
        address = cluster_address(settings.ray_address)
        fallback = "so there would be no pool" if settings.pool else "so threads would flush"
        try:
            version = metadata.version("ray")
        except metadata.PackageNotFoundError:
            self._add("warning", f"Ray is not installed, {fallback}")
            return
        if not address:
            self._add("ok", f"Ray {version}; outside a cluster, a private head will be started")
        elif address == "auto" or _is_listening(address):
            self._add("ok", f"Ray {version}; {address} needs a node on this machine")
        else:
            self._add("warning", f"nothing answers at {address}, {fallback} until Ray is there")

    def _capacity(self, settings: Settings, token_bytes: int, block_size: int) -> None:
        sizes = [whole_pages(token_bytes * block_size)]
        self.tokens["cpu"] = (
            divide_host(settings.host_size, sizes, staging_for(settings)).slots * block_size
        )
        message = f"{format_size(token_bytes)} a token; host memory holds {self.tokens['cpu']:,}"
        if settings.writes_disk:
            disk = divide_disk(settings, sizes, Shape([Group("full", block_size)], block_size))
            self.tokens["disk"] = disk.slots * len(settings.disk_path) * block_size
            message += f" and the disk {self.tokens['disk']:,}"
        self._add("ok", f"{message} tokens")


def _is_listening(address: str) -> bool:
    try:
        parts = urlsplit(address if "://" in address else f"//{address}")
        if not (parts.hostname and parts.port):
            return False
        socket.create_connection((parts.hostname, parts.port), _CONNECT_SECONDS).close()
    except (OSError, ValueError):
        return False
    return True
