"""The engine's own checks of this machine, and warnings about what would start but work badly."""

import socket
from importlib import metadata
from pathlib import Path
from urllib.parse import urlsplit

from ...events._curve import Curve
from ...events._endpoints import check_endpoint, rank_endpoint
from ...tiering._config.memory import free_memory, require_memory
from ...tiering._config.settings import Settings, SetupError
from ...tiering._config.sizes import format_size
from ...tiering._disk.budget import require_disk
from ...tiering._disk.filesystem import kind_of, try_calls
from ...tiering._disk.folders import folders
from ...tiering._ray.launcher import cluster_address, require_cluster
from ...tiering._remote.opening import try_bucket
from ...tiering._worker.arena import PAGE, Arena
from .._dry_run.messages import Placement
from .._terminal import plural
from .report import Level, Report

_CONNECT_SECONDS = 2.0
_TIGHT_MEMORY = 0.9  # Of the free memory.
_POOR_FILESYSTEMS = {
    "tmpfs": "takes memory, on top of host_size",
    "overlay": "is deleted with the container: mount a volume there",
}


def check_machine(report: Report, settings: Settings, placement: Placement) -> None:
    if placement.by_ray:
        reason = "Ray chooses the machines: check the settings alone on each of them"
        report.add("not checked", "machine", reason)
        return
    with report.checking("memory"):
        _memory(report, settings.host_size // placement.machines, placement.engines)
    for root in settings.disk_path:
        with report.checking("disk"):
            _disk(report, settings, root, placement.engines)
    if settings.remote_url:
        with report.checking("remote"):
            _remote(report, settings)
    with report.checking("events"):
        _events(report, settings, placement)
    if settings.pool or (settings.writes_disk and settings.flush == "ray"):
        with report.checking("ray"):
            _ray(report, settings)


def _memory(report: Report, each: int, engines: int) -> None:
    if not (size := each * engines):
        report.add("ok", "memory", "no host tier")
        return
    ranks = f"for {engines} data-parallel ranks, " * (engines > 1)
    try:
        require_memory(size)
    except SetupError as error:
        raise SetupError(ranks + str(error).removeprefix("kvtier: ")) from None
    _try_arena()
    free, where = free_memory()
    message = f"{ranks}host_size takes {format_size(size)} of {format_size(free)} free {where}"
    if size > _TIGHT_MEMORY * free:
        report.add("warning", "memory", f"{message}, which leaves little for vLLM itself")
    else:
        report.add("ok", "memory", message)


def _try_arena() -> None:
    """A sandbox can forbid any of the calls that a worker makes for its host tier."""
    try:
        Arena.create(1, PAGE).commit(0, 1)
    except OSError as error:
        raise SetupError(f"the host tier's shared memory cannot be made here: {error}") from None


def _disk(report: Report, settings: Settings, root: Path, engines: int) -> None:
    share = (settings.disk_size or 0) // len(settings.disk_path)
    for warning in require_disk(root, share if settings.writes_disk else None, engines):
        report.add("warning", "disk", warning)
    stored = len({folder.fingerprint for folder in folders(root)})
    found = f"; it holds data of {plural(stored, 'fingerprint')}" if stored else ""
    if not settings.writes_disk:
        level: Level = "ok" if stored else "warning"
        report.add(level, "disk", f"{root} can be read{found or '; it is empty'}")
        return
    abilities = try_calls(root)
    with_io = ", with direct I/O" if abilities.direct_io else ""
    report.add("ok", "disk", f"{root} has room for {format_size(share * engines)}{with_io}{found}")
    for lack in abilities.lacks():
        report.add("warning", "disk", f"{root} {lack}")
    if (kind := kind_of(root)) in _POOR_FILESYSTEMS:
        report.add("warning", "disk", f"{root} is on {kind}, which {_POOR_FILESYSTEMS[kind]}")


def _remote(report: Report, settings: Settings) -> None:
    opened = try_bucket(settings)
    if opened.outage:
        report.add(
            "warning", "remote", f"{opened.outage}, so it would be set aside and tried again"
        )
    else:
        also = " and written" * settings.writes_remote
        report.add("ok", "remote", f"{settings.remote_url} can be read{also}")
    for warning in opened.warnings:
        report.add("warning", "remote", warning)


def _events(report: Report, settings: Settings, placement: Placement) -> None:
    endpoint = settings.events_endpoint
    if not endpoint:
        report.add("ok", "events", "off")
        return
    try:
        curve = Curve.read(settings.events_key_file, "events_key_file")
    except ValueError as error:
        raise SetupError(str(error)) from None
    if curve:
        report.add("ok", "events", f"encrypted with the key in {settings.events_key_file}")
    ranks = range(placement.first_rank, placement.first_rank + placement.engines)
    for address in dict.fromkeys(rank_endpoint(endpoint, rank) for rank in ranks):
        try:
            check_endpoint(address, curve)
        except OSError as error:
            raise SetupError(f"events_endpoint: {error.strerror}") from None
        report.add("ok", "events", f"{address} is free")
    if settings.events_are_open:
        report.add("warning", "events", "whoever can reach that address can read users' prompts")


def _ray(report: Report, settings: Settings) -> None:
    require_cluster(settings)
    address = cluster_address(settings.ray_address)
    fallback = "so there would be no pool" if settings.pool else "so threads would flush"
    try:
        version = metadata.version("ray")
    except metadata.PackageNotFoundError:
        report.add("warning", "ray", f"Ray is not installed, {fallback}")
        return
    if not address:
        report.add("ok", "ray", f"Ray {version}; outside a cluster, a private head will be started")
    elif address == "auto" or _is_listening(address):
        report.add("ok", "ray", f"Ray {version}; {address} needs a node on this machine")
    else:
        report.add("warning", "ray", f"nothing answers at {address}, {fallback} until Ray is there")


def _is_listening(address: str) -> bool:
    try:
        parts = urlsplit(address if "://" in address else f"//{address}")
        if not (parts.hostname and parts.port):
            return False
        socket.create_connection((parts.hostname, parts.port), _CONNECT_SECONDS).close()
    except (OSError, ValueError):
        return False
    return True
