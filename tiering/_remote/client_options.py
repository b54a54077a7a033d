"""The options of obstore's HTTP client, from the provider's variables.

obstore reads those variables itself only if it is given no client options at all, and kvtier has
to give it a timeout.
"""

import os
from datetime import timedelta
from pathlib import Path
from typing import Any

from .errors import refusal

_PREFIXES = {"s3": "AWS_", "gs": "GOOGLE_", "az": "AZURE_"}
# The timeout is not among these, since each kind of request has its own.
_OPTIONS = (
    "allow_http",
    "allow_invalid_certificates",
    "connect_timeout",
    "default_content_type",
    "http1_only",
    "http2_keep_alive_interval",
    "http2_keep_alive_timeout",
    "http2_keep_alive_while_idle",
    "http2_only",
    "pool_idle_timeout",
    "pool_max_idle_per_host",
    "proxy_ca_certificate",
    "proxy_excludes",
    "proxy_url",
    "randomize_addresses",
    "read_timeout",
    "user_agent",
)
_CA_BUNDLE = "AWS_CA_BUNDLE"


def client_options(scheme: str, timeout: timedelta) -> dict[str, Any]:
    """Raises `BucketError`."""
    # Plain HTTP is allowed by default, because the user's endpoint says whether it is used.
    options: dict[str, Any] = {"timeout": timeout, "allow_http": True}
    for option in _OPTIONS:
        if value := os.environ.get(_PREFIXES[scheme] + option.upper()):
            options[option] = value
    if scheme == "s3" and (bundle := os.environ.get(_CA_BUNDLE)):
        options["root_certificate"] = _read_certificates(Path(bundle))
    return options


def _read_certificates(path: Path) -> bytes:
    try:
        content = path.read_bytes()
    except OSError as error:
        raise refusal(f"{_CA_BUNDLE}={str(path)!r} cannot be read: {error.strerror}") from None
    if b"BEGIN CERTIFICATE" not in content:
        raise refusal(f"{_CA_BUNDLE}={str(path)!r} has no certificate in PEM form")
    return content
