"""kvtier's entry point in vLLM's general plugins, which every vLLM process loads.

One entry point serves both the connector and `KVTIER_CHECK`, so that no `VLLM_PLUGINS` list can
load the first without the second. vLLM ignores a plugin that fails to import, so this module
imports next to nothing.
"""

from ..kv_connector import _plugin as connector_plugin


def register() -> None:
    if value := connector_plugin.requested_check():
        from ._check.in_vllm import check_instead_of_serving

        check_instead_of_serving(value)
    connector_plugin.register()
