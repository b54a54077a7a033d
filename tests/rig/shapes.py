"""The engines that the rig can be: model shapes and settings, as vLLM's own configuration."""

import atexit
import copy
import functools
import math
import shutil
import tempfile
import time
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import SimpleNamespace

import torch
from vllm import config as vllm
from vllm.v1.core import kv_cache_utils
from vllm.v1.kv_cache_interface import AttentionSpec, KVQuantMode, MambaSpec, MLAAttentionSpec
from vllm.v1.kv_cache_layout import KVCacheLayout

from kvtier.tiering._policy.registry import DEFAULT_POLICY
from kvtier.tiering._scheduler import read_ahead
from tests import models

from . import releases

WINDOW, CHUNK, DRAFTS = 40, 48, 3
# DeepSeek-V4's window groups, beside its full one of 256 tokens: the block size and the window.
V4 = {"window 64": (64, 128), "window 8": (8, 128), "window 4": (4, 8)}
LAYOUTS = [layout.name for layout in KVCacheLayout]


@dataclass(frozen=True)
class Setup:
    groups: tuple[str, ...] = ("full",)
    tp: int = 1
    pp: int = 1
    dcp: int = 1  # So many of the tensor-parallel ranks share each block of full attention.
    layout: str = "LBNHC"
    block_size: int = 16
    extensible: bool = False  # As on a GPU: each layer has a storage of its own.
    kernel_block: int | None = None
    sharing: bool = False  # One more layer, which reads another's KV.
    eagle: bool = False
    match_unit: int | None = None
    checkpoint_every: int | None = 0
    exact_junctions: bool = False  # Whether a state is kept where prompts part inside a block.
    chunk_alignment: int = 1  # Above 1, a prompt may not end on a chunk of one token.

    asynchronous: bool = False
    scheduling: str = "fcfs"
    step_tokens: int = 64
    prefill_chunk: int = 0  # The most that one request gets of a step, if others are waiting.
    most_requests: int = 4
    longest: int = 256
    whole_prompt_must_fit: bool = True
    vllm_events: bool = True
    most_loads: int | None = None
    most_loads_a_step: int | None = None
    blocking: bool = False  # Whether threads, and steps, take time to wait for the device.
    busy_requests: int = 32  # From this many in a step, bookkeeping is left to a task.
    busy_fills: int = 4  # From this many in a step, generated blocks are gathered into runs.
    waste: float = read_ahead._WASTE  # With more, even a small host tier is read ahead into.
    is_checked: bool = True  # Whether the weights' first check is over before any request comes.
    patience: float = math.inf  # The seconds that a load may take, however quick computing is.

    device_blocks: int = 48
    host_blocks: int = 128
    disk_blocks: int = 0  # Roughly: the store's own budget has the last word.
    remote_blocks: int = 0
    remote_mode: str = "read-write"
    encrypted: bool = False
    span: int = 32  # The least tokens in a remote object.
    piece_blocks: int = 3
    drives: int = 1
    ray: bool = False  # Whether simulated actors write the disk tier.
    disk_mode: str = "read-write"
    policy: str = DEFAULT_POLICY
    settings: dict = field(default_factory=dict)

    def but(self, **changes):
        return replace(self, **changes)


SHAPES = {
    "full": Setup(),
    "window and full": Setup(("window", "full")),
    "window only": Setup(("window",)),
    "chunked and full": Setup(("chunked", "full")),
    "recurrent and full": Setup(("full", "recurrent")),
    "recurrent, finer hashes": Setup(("full", "recurrent"), match_unit=8),
    "recurrent, inner checkpoints": Setup(("full", "recurrent within a step")),
    "two block sizes": Setup(("full", "wide window")),
    "mla on two ranks": Setup(("mla",), tp=2),
    "tensor parallel": Setup(tp=2),
    "pipeline parallel": Setup(("window", "full"), pp=2),
    "tensor and pipeline parallel": Setup(tp=2, pp=2),
    "a stage without a group": Setup(("full", "early window"), pp=2),
    "shared layers": Setup(sharing=True),
    "fp8": Setup(("fp8",)),
    "fp8 beside fp16": Setup(("fp8", "window")),
    "split kernel blocks": Setup(kernel_block=4),
    "eagle": Setup(eagle=True),
    "eagle with a window": Setup(("full", "window"), eagle=True),
    **{name: Setup(("full", "window"), layout=name) for name in LAYOUTS},
    "a GPU's defaults": Setup(block_size=64, extensible=True),
    "a GPU's defaults, hybrid": Setup(
        ("full", "window", "recurrent"), block_size=64, extensible=True
    ),
    "extensible, blocks first": Setup(("full", "window"), layout="BLHNC", extensible=True),
    "a ring buffer first": Setup(("ring", "full", "window")),
    "a window that is replayed": Setup(("full", "replayed window", "wide ring")),
    "a subclass with sinks": Setup(("sink",)),
    "a windowed drafter": Setup(("full", "draft window"), eagle=True),
    "recurrent with speculation": Setup(("full", "recurrent"), eagle=True),
    "inner checkpoints, finer hashes": Setup(
        ("full", "recurrent within a step"), block_size=32, match_unit=8
    ),
    "finer hashes, exact junctions": Setup(
        ("full", "recurrent", "recurrent"), block_size=32, match_unit=8, exact_junctions=True
    ),
    "finer hashes with speculation": Setup(("full", "recurrent"), eagle=True, match_unit=8),
    "recurrent and a narrow window": Setup(("full", "recurrent", "narrow window"), block_size=64),
    "mla, decode context parallel": Setup(("mla",), tp=2, dcp=2),
    "decode context parallel": Setup(tp=4, dcp=2),
    "recurrent, decode context parallel": Setup(("mla", "recurrent"), tp=4, dcp=4),
    "DeepSeek-V4": Setup(
        ("full", "window 64", "window 64", "window 8", "window 4"),
        block_size=256,
        step_tokens=256,
        longest=1280,
        device_blocks=260,
        host_blocks=400,
    ),
}
if releases.IS_0_34:  # Its own scheduler cannot build that manager.
    del SHAPES["a subclass with sinks"]
SMALL_SHAPES = [name for name, setup in SHAPES.items() if setup.longest == Setup.longest]


def window_of(kind):
    return V4[kind][1] if kind in V4 else WINDOW


def _kind(name, setup):
    """A layer's spec, its manager and that one's parameters. Pages are all of one size."""
    block_size = setup.block_size
    half = {"block_size": block_size, "num_kv_heads": 2, "head_size": 4, "dtype": torch.float16}
    plain, full, ring = AttentionSpec(**half), "FullAttentionManager", "CircularBufferManager"
    sliding, window = "SlidingWindowManager", {"sliding_window": WINDOW}
    fp8 = {"head_size": 8, "dtype": torch.uint8, "kv_quant_mode": KVQuantMode.FP8_PER_TENSOR}
    latent = half | {"num_kv_heads": 1, "head_size": 16, "max_tp_shards": 1}
    parts, page = (((40,), (6, 8)), (torch.float32, torch.float16)), plain.page_size_bytes
    state = MambaSpec(block_size, *parts, page_size_padded=page)
    if name in V4:
        size, tokens = V4[name]
        small = replace(
            plain, block_size=size, head_size=(head := 4 * block_size // size), head_size_v=head
        )
        return small, sliding, {"sliding_window": tokens}
    draft = window | {
        "num_speculative_tokens": DRAFTS,
        "max_in_flight_steps": setup.pp + setup.asynchronous,
        "num_lookahead_tokens": DRAFTS,
    }
    recurrent = {"enable_prefix_caching": True, "num_speculative_blocks": DRAFTS * setup.eagle}
    checkpoints = {"num_prefill_checkpoint_blocks": 1, "prefill_checkpoint_alignment": 1}
    if setup.chunk_alignment > 1:
        checkpoints["prefill_chunk_alignment"] = setup.chunk_alignment
    quarter = {"block_size": block_size // 4, "head_size": 16, "head_size_v": 16}
    return {
        "full": (plain, full, {}),
        "sink": (plain, "SinkFullAttentionManager", {"sink_len": block_size}),
        "ring": (plain, ring, {}),
        "reference window": (plain, "RSWAManager", {"rswa_window": WINDOW}),
        # It sets where hits can end: past the replayed window, as in DeepSeek-V4.1.
        "wide ring": (
            replace(plain, block_size=4 * block_size, num_kv_heads=1, head_size=2, head_size_v=2),
            ring,
            {},
        ),
        "draft window": (plain, "DFlashSlidingWindowManager", draft),
        "replayed window": (plain, sliding, window | {"bounded_replay": True}),
        "window": (plain, sliding, window),
        "early window": (plain, sliding, window),
        "narrow window": (replace(plain, **quarter), sliding, window),
        "wide window": (replace(plain, block_size=2 * block_size, num_kv_heads=1), sliding, window),
        "chunked": (plain, "ChunkedLocalAttentionManager", {"attention_chunk_size": CHUNK}),
        "recurrent": (state, "MambaManager", recurrent),
        "recurrent within a step": (state, "MambaManager", recurrent | checkpoints),
        "mla": (MLAAttentionSpec(**latent), full, {}),
        "fp8": (AttentionSpec(**half | fp8), full, {}),
    }[name]


@functools.cache
def _model_config():
    folder = models.llama(Path(tempfile.mkdtemp(prefix="kvtier-rig-model-")))
    atexit.register(shutil.rmtree, folder)
    return vllm.ModelConfig(str(folder), skip_tokenizer_init=True, served_model_name="rig")


def _eagle():
    # The real class starts a process to inspect the drafter. These are the figures that it gives.
    figures = SimpleNamespace(
        num_lookahead_tokens=DRAFTS,
        num_scheduled_spec_tokens=DRAFTS,
        num_prefill_lookahead_tokens=1,
    )
    return SimpleNamespace(
        speculator_config=figures,
        method="eagle",
        draft_model_config=None,
        draft_load_config=None,
        num_speculative_tokens=DRAFTS,
        num_speculative_tokens_per_batch_size=None,
        max_num_new_slots_for_drafting=0,
        prefill_skip_draft_verification=False,
        uses_target_hidden_states=True,
        disable_eagle_block_drop=False,
        use_eagle_block_drop=lambda: True,
        needs_eagle_block_drop=lambda: True,
    )


def engine_config(setup, weights):
    model = copy.copy(_model_config())
    model.max_model_len, model.seed = setup.longest, weights
    config = vllm.VllmConfig(
        model_config=model,
        device_config=vllm.DeviceConfig("cpu"),
        cache_config=vllm.CacheConfig(
            block_size=setup.block_size,
            enable_prefix_caching=True,
            prefix_cache_retention_interval=setup.checkpoint_every,
            enable_mamba_shared_prefix_checkpoint=setup.exact_junctions,
        ),
        scheduler_config=vllm.SchedulerConfig(
            max_num_seqs=setup.most_requests,
            max_num_batched_tokens=setup.step_tokens,
            long_prefill_token_threshold=setup.prefill_chunk,
            max_model_len=setup.longest,
            is_encoder_decoder=False,
            policy=setup.scheduling,
            async_scheduling=setup.asynchronous,
            scheduler_reserve_full_isl=setup.whole_prompt_must_fit,
            max_num_inflight_kv_loads=setup.most_loads,
            **releases.loads_a_step(setup.most_loads_a_step),
        ),
    )
    # Set afterwards, since vLLM would look for the devices and files that they imply.
    config.instance_id = str(time.time_ns())
    config.load_config.load_format = "dummy"
    config.scheduler_config.disable_hybrid_kv_cache_manager = False
    cache, parallel = config.cache_config, config.parallel_config
    cache.kv_cache_layout, cache.prefix_match_unit = setup.layout, setup.match_unit
    cache.num_gpu_blocks = setup.device_blocks + 1
    parallel.tensor_parallel_size, parallel.pipeline_parallel_size = setup.tp, setup.pp
    parallel.world_size, parallel.decode_context_parallel_size = setup.tp * setup.pp, setup.dcp
    if setup.vllm_events:
        config.kv_events_config = vllm.KVEventsConfig(enable_kv_cache_events=True, publisher="null")
    if setup.eagle:
        config.speculative_config, config.num_hash_lookahead_tokens = _eagle(), 1
    return config


def _groups(setup, stage):
    groups = []
    for number, kind in enumerate(setup.groups):
        names = [f"{stage}.{number}.{layer}" for layer in range(2)]
        if kind.startswith("early") and stage:
            names = []
        if setup.eagle and not number and stage == setup.pp - 1:
            names[-1] = "drafter"
        groups.append(releases.cache_group(names, *_kind(kind, setup)))
    return groups


def is_sharded(setup, kind):
    return setup.dcp > 1 and "recurrent" not in kind


def block_tokens(setup, caches):
    """The tokens in a block of each group, on all ranks together."""
    sizes = (getattr(group, "kv_cache_spec", group).block_size for group in caches.kv_cache_groups)
    pairs = zip(setup.groups, sizes, strict=True)
    return [size * setup.dcp if is_sharded(setup, kind) else size for kind, size in pairs]


def cache_config(setup, config, stage):
    """One pipeline stage's cache groups and tensors, laid out by vLLM."""
    stages = [_groups(setup, each) for each in range(setup.pp)]
    caches = releases.lay_out(config, stages, stage, setup.device_blocks + 1)
    sizes = kv_cache_utils.resolve_kv_cache_block_sizes(caches, config)
    config.cache_config.hash_block_size = caches.hash_block_size = sizes[1]
    caches.cache_hit_alignment_tokens = kv_cache_utils.resolve_cache_hit_alignment_tokens(
        caches, config, *sizes
    )
    return caches, sizes[0]


def connector_settings(setup, folder):
    arenas = setup.pp * (1 if setup.groups == ("mla",) and setup.dcp == 1 else setup.tp)
    slot = max(setup.block_size * 64, 4096)
    settings = {"host_size": setup.host_blocks * slot * arenas, "policy": setup.policy}
    if setup.disk_blocks:
        links = 900 if set(setup.groups) <= {"full", "mla", "fp8", "sink"} else 6000
        links *= 3 if setup.block_size > 64 else 1
        overhead = (28 << 10) * (arenas + 1) * setup.drives
        settings |= {
            "disk_path": [str(folder / f"drive{number}") for number in range(setup.drives)],
            "disk_size": setup.disk_blocks * ((slot + 104) * arenas + links) + overhead,
            "disk_mode": setup.disk_mode,
            "flush": "ray" if setup.ray else "thread",
        }
    if setup.remote_blocks:
        settings |= {
            "remote_url": (folder / "bucket").as_uri(),
            "remote_size": setup.remote_blocks * (slot + 200) * arenas,
            "remote_mode": setup.remote_mode,
            "remote_key_file": str(folder / "key") if setup.encrypted else None,
            "allow_unencrypted": [] if setup.encrypted else ["remote"],
        }
    if setup.ray:
        settings["ray_address"] = "127.0.0.1:1"  # Nothing connects to it.
    return settings | setup.settings
