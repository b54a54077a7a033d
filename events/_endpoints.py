"""The `events_endpoint` setting: whether it can work, and what it means for each rank."""

from ._addresses import split_address
from ._curve import Curve
from ._listeners import Listeners


def well_formed(endpoint: str) -> str:
    """Return the endpoint, or raise `ValueError` if no machine could bind it."""
    split_address(endpoint)
    return endpoint


def check_endpoint(endpoint: str, curve: Curve | None = None) -> None:
    """Raise the OSError that a `Publisher` on this endpoint would."""
    Listeners(endpoint, curve).close()


def rank_endpoint(endpoint: str, dp_rank: int) -> str:
    """Where a data-parallel rank publishes: the port plus its rank, or the path plus `.dpRANK`."""
    try:
        host, port = split_address(endpoint)
    except ValueError:
        return endpoint  # The error is reported when the endpoint is bound.
    if dp_rank == 0:
        return endpoint
    if not host:
        return f"{endpoint}.dp{dp_rank}"
    if port == 0:
        return endpoint  # Each rank gets a free port of its own.
    return f"tcp://{host}:{port + dp_rank}"
