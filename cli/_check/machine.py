"""The engine's own checks of this machine, and warnings about what would start but work badly."""

import socket
from collections.abc import Sequence
from importlib import metadata
from urllib.parse import urlsplit

from ...events._endpoints import check_endpoint, rank_endpoint
from ...tiering._build import ray_uses
from ...tiering._config.memory import free_memory, require_memory
from ...tiering._config.settings import CommonSettings, SetupError
from ...tiering._config.sizes import format_size
from ...tiering._contract.settings import Settings
from ...tiering._contract.spec import RayUse
from ...tiering._ray.launcher import cluster_address, require_cluster
from ...tiering._scheduler.event_source import read_curve
from ...tiering._worker.arena import PAGE, Arena
from .._dry_run.messages import Placement
from .ray_trial import Answer, try_head
from .report import Report

_CONNECT_SECONDS = 2.0
_TIGHT_MEMORY = 0.9  # Of the free memory.


def check_machine(report: Report, settings: Settings, placement: Placement) -> None:
    if placement.by_ray:
        reason = "Ray chooses the machines: on each, run kvtier check with only kvtier's settings"
        report.add("not checked", "machine", reason)
        return
    common = settings.common
    with report.checking("memory"):
        _memory(report, common.host_size // placement.machines, placement.engines)
    for spec in settings.tiers:
        with report.checking(spec.name):
            for finding in spec.check_machine(placement.engines):
                report.add(finding.level, spec.name, finding.message)
    with report.checking("events"):
        _events(report, common, placement)
    if uses := ray_uses(settings):
        with report.checking("ray"):
            _ray(report, common.ray_address, uses)


def _memory(report: Report, each: int, engines: int) -> None:
    size = each * engines
    if not size:
        report.add("ok", "memory", "no host tier")
        return
    ranks = f"for {engines} data-parallel ranks, " if engines > 1 else ""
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


def _events(report: Report, settings: CommonSettings, placement: Placement) -> None:
    endpoint = settings.events_endpoint
    if not endpoint:
        report.add("ok", "events", "off")
        return
    curve = read_curve(settings)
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


def _ray(report: Report, ray_address: str | None, uses: Sequence[RayUse]) -> None:
    require_cluster(ray_address, uses)
    address = cluster_address(ray_address)
    fallback = "so " + " and ".join(use.without for use in uses)
    try:
        version = metadata.version("ray")
    except metadata.PackageNotFoundError:
        report.add("warning", "ray", f"Ray is not installed, {fallback}")
        return
    if not address:
        report.add("ok", "ray", f"Ray {version}; outside a cluster, a private head will be started")
    elif address == "auto":
        report.add("not checked", "ray", f"Ray {version}; the engine looks for a cluster itself")
    elif _is_listening(address):
        _ray_head(report, address, fallback)
    else:
        report.add("warning", "ray", f"nothing answers at {address}, {fallback} until Ray is there")


def _ray_head(report: Report, address: str, fallback: str) -> None:
    answer = try_head(address)
    if answer is Answer.TOKEN_REFUSED:
        raise SetupError(
            f"the Ray cluster at {address} has refused this environment's token, {fallback}: set"
            " RAY_AUTH_TOKEN or RAY_AUTH_TOKEN_PATH to the cluster's, or RAY_AUTH_MODE=disabled if"
            " it has none"
        )
    if answer is Answer.ACCEPTED:
        report.add(
            "ok", "ray", f"{address} lets this engine in, if this machine is one of its nodes"
        )
    else:
        report.add("warning", "ray", f"what listens at {address} did not answer as Ray, {fallback}")


def _is_listening(address: str) -> bool:
    try:
        parts = urlsplit(address if "://" in address else f"//{address}")
        if not (parts.hostname and parts.port):
            return False
        socket.create_connection((parts.hostname, parts.port), _CONNECT_SECONDS).close()
    except (OSError, ValueError):
        return False
    return True
