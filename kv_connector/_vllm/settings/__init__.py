"""Every config field and variable of the supported vLLM releases, classed by its effect on KV.

The classes are in `entries`. They are model-labelled, from vLLM's documentation and source.
A setting that is not classed enters the fingerprint unless it has its default, and
`tests/contract/test_settings.py` names it.
"""

from .kv_types import gpu_facts
from .reading import always_recorded, unusual_settings
from .values import plain

__all__ = ["always_recorded", "gpu_facts", "plain", "unusual_settings"]
