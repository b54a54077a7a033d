"""Starts the process that drives Ray for an engine. The engine itself never joins Ray."""

import os
import sys
from collections.abc import Sequence

from .._config.settings import SetupError
from .._contract.spec import RayUse
from .._runtime.processes import start_helper
from .._runtime.rpc import Channel, Connection

# With these the driver would pass for the engine's job, and upload or install that job's files.
_FOR_THE_JOB = ("RAY_JOB_CONFIG_JSON_ENV_VAR", "RAY_RUNTIME_ENV_HOOK", "RAY_ADDRESS")


def cluster_address(setting: str | None) -> str | None:
    """The Ray that this process runs in, else the one named, else None for a private one."""
    ray = sys.modules.get("ray")
    if ray and ray.is_initialized():
        return str(ray.get_runtime_context().gcs_address)
    if setting:
        return setting
    # An HTTP address is a dashboard's, which people export for `ray job submit`.
    exported = os.environ.get("RAY_ADDRESS", "")
    if not exported or exported.startswith(("http://", "https://")):
        return None
    return exported


def require_cluster(ray_address: str | None, uses: Sequence[RayUse]) -> None:
    """Raise `SetupError` unless the actors that these tiers ask for have a Ray to run in."""
    address = cluster_address(ray_address)
    for use in uses:
        if use.needs_cluster and not address:
            raise SetupError(
                f"kvtier: {use.setting} needs a Ray cluster that its engines share:"
                " set ray_address or RAY_ADDRESS to its HOST:PORT, or start the engine inside Ray"
            )
    if not address or "://" not in address:
        return
    key = "ray_address" if address == ray_address else "RAY_ADDRESS"
    kind = "a Ray Client address" if address.startswith("ray://") else "a URL"
    ways_out = [use.instead for use in uses if use.instead]
    otherwise = ""
    if len(ways_out) == len(uses):  # Doing without Ray helps only if every tier can.
        otherwise = f", or {' and '.join(ways_out)}"
    raise SetupError(
        f"kvtier: {key}={address!r} is {kind}, but kvtier's actors share the engine's memory:"
        " make this machine a node with `ray start --address HOST:6379`, and set ray_address"
        f" to that HOST:6379{otherwise}"
    )


def _driver_env() -> dict[str, str]:
    env = {name: value for name, value in os.environ.items() if not name.startswith(_FOR_THE_JOB)}
    # Under `uv run`, Ray would copy the working folder, and build a new environment from it.
    env["RAY_ENABLE_UV_RUN_RUNTIME_ENV"] = "0"
    return env


class RayLauncher:
    """The connection to the driver. `Supervisor`'s tasks own it, in the scheduler's process."""

    def __init__(self, address: str | None) -> None:
        self._address = address
        self._channel: Channel | None = None
        self._closed = False

    def driver(self) -> Connection:
        """The running driver, started anew if the last has ended. Raises `OSError`."""
        if self._closed:
            raise ConnectionError("the engine is shutting down")
        if self._channel is None or self._channel.closed.done():
            module = f"{__package__}.driver"
            self._channel = start_helper(module, [self._address or ""], _driver_env()).channel
        return self._channel

    def stop_driver(self) -> None:
        """End the driver by closing its socket. The next call of `driver` starts another."""
        if self._channel:
            self._channel.close()

    def close(self) -> None:
        self._closed = True
        self.stop_driver()
