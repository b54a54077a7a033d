"""What runs in vLLM's scheduler process. Start with `manager.py`."""

from .core import Engine, Identity, identify
from .event_source import TierChange
from .manager import CacheManager, Filled, RequestState
from .metrics import PREFIX, SERIES
from .offload import DeviceChanges
