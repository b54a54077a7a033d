"""What runs in vLLM's scheduler process. Start with `manager.py` and `engine_client.py`."""

from .._board.leading import once_each
from .._board.notes import Purge
from .._board.verdict import amounts_or_raise
from .._policy.base import Answer
from .engine import Engine, Identity, identify
from .engine_client import EngineClient, Filled
from .manager import CacheManager
from .metrics import PREFIX
from .offload import DeviceChanges
from .prefill import Prefill
from .request import RequestState
from .tier_changes import TierChange
from .usage import End
