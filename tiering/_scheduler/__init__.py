"""What runs in vLLM's scheduler process. Start with `manager.py`."""

from .core import Engine, Identity, identify
from .costs import Prefill
from .manager import CacheManager, Filled
from .metrics import PREFIX, SERIES
from .offload import DeviceChanges
from .request import RequestState
from .tier_changes import TierChange
