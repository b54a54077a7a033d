"""Keeps stored prompts off vLLM's own event stream where other users could read them."""

import re

from vllm.config import VllmConfig

from ...tiering._build import Settings
from ...tiering._config import SetupError

# A socket file has permissions. An abstract socket, `ipc://@name`, has none, and vLLM does not
# check who connects to it.
_PRIVATE = re.compile(r"inproc://|ipc://(?!@)")


def refuse_open_stream(config: VllmConfig, settings: Settings) -> None:
    """Raises `SetupError` unless vLLM's stream is off, is private, or is allowed to be open."""
    events = config.kv_events_config
    if not events or not events.enable_kv_cache_events or events.publisher == "null":
        return
    # With host memory alone, kvtier adds no prompt that vLLM has not put on the stream itself.
    if "events" in settings.common.allow_unencrypted or not settings.lasting:
        return
    addresses = {"endpoint": events.endpoint, "replay_endpoint": events.replay_endpoint}
    for name, address in addresses.items():
        if address and not _PRIVATE.match(address):
            raise SetupError(
                f"kvtier: --kv-events-config has {name}={address!r}, where whoever connects could"
                " read the tokens and salts of stored prompts, also those of earlier runs. vLLM"
                " cannot encrypt that stream, and events_key_file does not cover it: use"
                ' ipc:///path in a private folder, or add "allow_unencrypted": ["events"] to'
                " kvtier's settings"
            )
