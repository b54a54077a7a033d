"""What each release's module offers."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from vllm.config import LoadConfig, VllmConfig
from vllm.v1.kv_cache_interface import KVCacheConfig, KVCacheSpec
from vllm.v1.request import Request

from ....tiering._ledger import Hints


class CacheGroup(NamedTuple):
    """One of vLLM's cache groups."""

    layer_names: list[str]
    block_size: int
    manager: type
    # The distinct specs of the group's layers. A pipeline stage that has none of those layers gets
    # them too.
    specs: Sequence[KVCacheSpec]
    prefix_cacheable: bool
    dcp_sharded: bool  # Under decode context parallelism, each rank has some of a block's tokens.
    replay_tokens: int = 0  # How many tokens before a hit's end vLLM computes again.
    window: int = 0  # The tokens that a hit needs before its end, and one more.
    chunk: int = 0  # The tokens in a chunk, if the group has chunked local attention.


class Release(Protocol):
    DRAFT_WINDOW_MANAGERS: tuple[type, ...]
    """vLLM's managers for the sliding window of a drafter."""
    LAYERS_CALL: str
    """The name of the call that describes each layer's cache, on a worker and in `attn_utils`."""
    CALLS_CONNECTOR_BEFORE_WRITING: bool
    """Whether `handle_preemptions` runs before a step zeroes reused blocks or copies into them."""

    def cache_groups(self, caches: KVCacheConfig) -> list[CacheGroup]: ...

    def layer_specs(self, group: Any) -> list[KVCacheSpec]:
        """The spec of each layer that this rank has in one of vLLM's cache groups."""

    def unsupported(self, config: VllmConfig) -> Mapping[str, object]:
        """What only this release cannot serve, by name, and whether the engine has it."""

    def loader_class(self, load: LoadConfig) -> type: ...

    def hints_of(self, request: Request) -> Hints | None:
        """The `cpu.*` actions in a request's `kv_hints`, within the limits of vLLM's parser."""

    def allow_another_load(self, request: Request) -> None:
        """Have vLLM ask the connector again about a request whose load has failed."""

    def share_handshakes(self) -> None:
        """See to it that each child of a `MultiConnector` gets its own workers' handshakes."""

    def store_options(self) -> Mapping[str, Any]:
        """What vLLM's own offloading manager wants to be told about a store."""

    def page_copy(self, page_bytes: int, to_device: bool) -> Callable[..., None]:
        """The function that vLLM's own offloading chooses to copy pages of this size on CUDA."""
