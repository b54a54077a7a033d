"""vLLM 0.34, which Ray's LLM libraries pin.

Types that differ in this release are written as `Any`, because mypy sees only the newest vLLM.
"""

import functools
import importlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from vllm.config import LoadConfig, VllmConfig
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorHandshakeMetadata
from vllm.distributed.kv_transfer.kv_connector.v1.multi_connector import MultiConnector
from vllm.model_executor.model_loader import _LOAD_FORMAT_TO_MODEL_LOADER

from ....tiering._ledger import Hints
from .base import CacheGroup

DRAFT_WINDOW_MANAGERS = ()
LAYERS_CALL = "get_kv_cache_spec"
CALLS_CONNECTOR_BEFORE_WRITING = False


def cache_groups(caches: Any) -> list[CacheGroup]:
    return list(map(_cache_group, caches.kv_cache_groups))


def _cache_group(group: Any) -> CacheGroup:
    whole = group.kv_cache_spec
    registry = importlib.import_module("vllm.v1.kv_cache_spec_registry").KVCacheSpecRegistry
    # Layers that differ only in their sizes come wrapped in one spec.
    wrapped = getattr(whole, "kv_cache_specs", {})
    specs = tuple(dict.fromkeys(wrapped.values())) if wrapped else (whole,)
    return CacheGroup(
        group.layer_names,
        whole.block_size,
        registry.get_manager_class(specs[0], group.role),
        specs,
        whole.prefix_cacheable,
        whole.dcp_sharded,
        whole.prefix_replay_tokens,
        window=getattr(specs[0], "num_retained_tokens", 0) + 1,
        chunk=getattr(specs[0], "attention_chunk_size", None) or 0,
    )


def layer_specs(group: Any) -> list[Any]:
    whole = group.kv_cache_spec
    wrapped = getattr(whole, "kv_cache_specs", {})
    return [wrapped.get(name, whole) for name in group.layer_names]


def unsupported(config: VllmConfig) -> Mapping[str, object]:
    drafts: Any = config.speculative_config
    return {
        # The drafter's KV in a block then depends on a token that the block's hash leaves out.
        "EAGLE or MTP without lookahead block hashes on vLLM 0.34": (
            drafts and drafts.needs_eagle_block_drop() and not config.num_hash_lookahead_tokens
        ),
        "Jina Embeddings 5 on vLLM 0.34, which reads some of its weights unseen": (
            "JinaEmbeddingsV5Model" in config.model_config.architectures
        ),
    }


def loader_class(load: LoadConfig) -> type:
    return _LOAD_FORMAT_TO_MODEL_LOADER.get(load.load_format, object)


def hints_of(request: Any) -> Hints | None:
    """This release has no `cpu.*` actions."""
    return None


def allow_another_load(request: Any) -> None:
    """This release asks the connector again after a failed load."""


@dataclass
class _Handshakes(KVConnectorHandshakeMetadata):
    by_child: list[Any]


@functools.cache
def share_handshakes() -> None:
    """Have a `MultiConnector` carry each child's own handshake.

    This release sends only the first child's, and gives that one to every child.
    """

    def collect(multi: Any) -> _Handshakes:
        return _Handshakes([child.get_handshake_metadata() for child in multi._connectors])

    def deal(multi: Any, by_rank: Mapping[Any, _Handshakes]) -> None:
        for number, child in enumerate(multi._connectors):
            own = {
                rank: handshakes.by_child[number]
                for rank, handshakes in by_rank.items()
                if handshakes.by_child[number] is not None
            }
            if own:
                child.set_xfer_handshake_metadata_pp_aware(own)

    multi: Any = MultiConnector
    multi.get_handshake_metadata = collect
    multi.set_xfer_handshake_metadata_pp_aware = deal


def store_options() -> Mapping[str, Any]:
    return {}


def page_copy(page_bytes: int, to_device: bool) -> Callable[..., None]:
    """vLLM's own function for copying pages of this size."""
    worker = importlib.import_module("vllm.v1.kv_offload.cpu.gpu_worker")
    layers = [[SimpleNamespace(page_size_bytes=page_bytes)]]
    copy: Callable[..., None] = worker._select_swap_blocks_fn(layers, gpu_to_cpu=not to_device)
    return copy
