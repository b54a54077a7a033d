"""What runs in vLLM's scheduler process. Start with `manager.py`."""

from .core import Engine, Identity, identify
from .costs import Prefill
from .event_source import TierChange
from .manager import CacheManager, Filled
from .metrics import PREFIX, SERIES
from .offload import DeviceChanges
from .request import RequestState
