"""Hooks on a worker's model loading, which comes long before vLLM builds the connector.

A model's *side files* are those in its folder that can change its KV although no loader reads them,
such as its code and quantization settings.
"""

import contextlib
import functools
import inspect
import logging
import os
import secrets
import sys
import time
from collections.abc import Callable, Iterator
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

from vllm import envs
from vllm.config import LoadConfig, ModelConfig, VllmConfig
from vllm.model_executor import model_loader
from vllm.model_executor.model_loader import default_loader, runai_streamer_loader
from vllm.model_executor.model_loader.utils import get_draft_load_config

from ...tiering._build import Settings, tier_switches
from ...tiering._config import SetupError
from ...tiering._runtime import log
from .._weights.digests import Digests
from .._weights.reads import WeightReads, Weights, side_files
from .cache_groups import refuse_by_config
from .event_privacy import refuse_open_stream
from .releases import release

# The loaders that show which files they read.
_WATCHED = (
    model_loader.DefaultModelLoader,
    model_loader.RunaiModelStreamerLoader,
    model_loader.ShardedStateLoader,
)
# A model's code counts as part of its weights, unless it is from one of these packages.
_FRAMEWORKS = {"vllm", "torch", "kvtier", *sys.stdlib_module_names}

# A time in nanoseconds since 1970 has this many digits.
_NANOSECOND_DIGITS = 19

# By the engine's `instance_id`: the call that gives its `Weights`, for the connector to fetch.
_loaded: dict[str, Callable[[], Weights]] = {}


def log_like_vllm() -> None:
    """Send kvtier's log to vLLM's handlers, unless it has its own."""
    theirs = logging.getLogger("vllm")
    if theirs.handlers and not log.handlers:
        log.handlers = list(theirs.handlers)
        log.propagate = False
        log.setLevel(theirs.level)


@functools.cache
def _has_entry_point() -> bool:
    return bool(metadata.entry_points(group="vllm.general_plugins", name="kvtier"))


def require_plugin() -> None:
    """Raise `SetupError` unless vLLM will load kvtier's plugin.

    Nothing else of kvtier's runs in a spawned worker before the weights load.
    """
    if not _has_entry_point():
        reason = "only kvtier's plugin sees them load, and its entry point is not installed"
        raise _unknowable(reason, "install kvtier with pip")
    if envs.VLLM_PLUGINS is not None and "kvtier" not in envs.VLLM_PLUGINS:
        raise _unknowable("only kvtier's plugin sees them load", "add kvtier to VLLM_PLUGINS")


def watch_loading(worker: Any, settings: Settings) -> None:
    """Wrap a worker's `load_model`, to refuse what cannot be served and identify the weights."""
    log_like_vllm()
    load_model = worker.load_model
    config = worker.vllm_config

    def load_watched(*args: Any, **kwargs: Any) -> None:
        refuse_by_config(config)
        refuse_open_stream(config, settings)
        if not settings.lasting:
            load_model(*args, **kwargs)
        elif kwargs.get("load_dummy_weights"):
            log.warning("kvtier: other ranks will supply the weights, so no stored block can hit")
            load_model(*args, **kwargs)
            _loaded[config.instance_id] = lambda: Weights(f"unknown {secrets.token_hex(16)}", {})
        else:
            refuse_lasting_tiers(config)
            reads = WeightReads(digests_for(config))
            with _watching(reads, config) as seen:
                load_model(*args, **kwargs)
            _require_seen(worker, seen)
            if reads.sets:
                _add_other_files(reads, worker)
                _loaded[config.instance_id] = reads.finish

    worker.load_model = load_watched


def loaded_weights(config: VllmConfig, lasting: bool) -> Weights:
    """The weights that this worker has loaded. It blocks until they are hashed.

    They are identified only if blocks can outlast the engine, as `lasting` says.
    """
    if not lasting:
        return Weights("not read", {})
    if finish := _loaded.pop(config.instance_id, None):
        return finish()
    if config.load_config.load_format == "dummy":
        return Weights("random", {})
    require_plugin()
    raise _unknowable("this worker class loads them unseen", "use vLLM's own")


def digests_for(config: VllmConfig) -> Digests:
    return Digests(Path(envs.VLLM_CACHE_ROOT, "kvtier-digests"), started_at(config))


def started_at(config: VllmConfig) -> float:
    """A time before the engine read any weights. vLLM names an instance by it, in nanoseconds."""
    digits = config.instance_id.split("_")[0]
    if digits.isdigit() and len(digits) >= _NANOSECOND_DIGITS:
        return int(digits) / 1e9
    return time.time()


def models_of(config: VllmConfig) -> list[tuple[ModelConfig, LoadConfig]]:
    """The model, and then any drafter. Methods such as n-gram have none."""
    models = [(config.model_config, config.load_config)]
    speculative = config.speculative_config
    if speculative and speculative.draft_model_config not in (None, config.model_config):
        models.append((speculative.draft_model_config, get_draft_load_config(config)))
    return models


def refuse_lasting_tiers(config: VllmConfig) -> None:
    """Raises `SetupError` if another run could not tell which blocks are this engine's."""
    algorithm = config.cache_config.prefix_caching_hash_algo
    if algorithm.startswith("xxhash") and os.getenv("PYTHONHASHSEED") is None:
        raise SetupError(
            f"kvtier: with --prefix-caching-hash-algo {algorithm}, no other run could find the"
            " stored blocks: set PYTHONHASHSEED, or use sha256"
        )
    for model, load in models_of(config):
        loader = release.loader_class(load)
        if loader not in (*_WATCHED, model_loader.DummyModelLoader):
            reason = f"--load-format {load.load_format} does not show which files it reads"
            raise _unknowable(reason, "use another format")
        location = model.model_weights or ""
        if "://" in location and load.load_format != "dummy":
            reason = f"those at {location!r} can change without a trace"
            raise _unknowable(reason, "download them and serve the folder")


def _unknowable(reason: str, fix: str) -> SetupError:
    switches = ", ".join(tier_switches())
    return SetupError(
        f"kvtier: stored blocks are tied to the weights, but {reason}: {fix}, or set none of"
        f" {switches}"
    )


@contextlib.contextmanager
def _watching(reads: WeightReads, config: VllmConfig) -> Iterator[set[str]]:
    """Within the context, add to `reads` each file that vLLM's loaders read.

    It gives a set that collects the names of the models whose files were seen.
    """
    seen: set[str] = set()
    reads.watch(_local_side_files(config), started_at(config))
    with contextlib.ExitStack() as hooks:

        def replace(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
            hooks.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, wrapper)

        for owner, name, parameter in _file_readers():
            replace(owner, name, _adding_files(getattr(owner, name), parameter, reads))
        for loader in _WATCHED:
            replace(loader, "load_weights", _requiring_files(loader.load_weights, reads, seen))
        yield seen
    # Again, for side files that have appeared meanwhile.
    reads.watch(_local_side_files(config), started_at(config))


class _FileReader(NamedTuple):
    """One of vLLM's functions that is given a list of weight files."""

    owner: Any  # The module or class that has the function.
    name: str
    parameter: str  # The one that has the list.


def _file_readers() -> list[_FileReader]:
    """Every watched loader hands its final list of files to one of these functions."""
    readers = []
    for module in (default_loader, runai_streamer_loader):
        for name in vars(module):
            if name.endswith("_weights_iterator"):
                readers.append(_FileReader(module, name, "hf_weights_files"))
    readers.append(_FileReader(model_loader.ShardedStateLoader, "iterate_over_files", "paths"))
    return readers


def _adding_files(
    read: Callable[..., Any], parameter: str, reads: WeightReads
) -> Callable[..., Any]:
    """Wrap a `_FileReader`, so that its files are added to `reads` before it opens them."""

    @functools.wraps(read)
    def add_and_read(*args: Any, **kwargs: Any) -> Any:
        files = inspect.signature(read).bind(*args, **kwargs).arguments[parameter]
        reads.add(files)
        for folder in {Path(file).absolute().parent for file in files}:
            reads.watch(side_files(folder))
        return read(*args, **kwargs)

    return add_and_read


def _requiring_files(
    load_weights: Callable[..., None], reads: WeightReads, seen: set[str]
) -> Callable[..., None]:
    """Wrap a loader's `load_weights`, to refuse a model that was not seen to read any file."""

    def load_and_check(loader: Any, model: Any, model_config: ModelConfig) -> None:
        sets_before = len(reads.sets)
        # Flint reads its GGUF file itself, and leaves the loader's iterator unstarted.
        gguf_paths = [getattr(module, "gguf_path", None) for module in model.modules()]
        reads.add(path for path in gguf_paths if path)
        load_weights(loader, model, model_config)
        if len(reads.sets) == sets_before and list(model.parameters()):
            reason = f"{type(model).__name__} reads {model_config.model!r} without the loader"
            raise _unknowable(reason, "serve a checkpoint that vLLM's loader reads")
        seen.add(model_config.model)

    return load_and_check


def _require_seen(worker: Any, seen: set[str]) -> None:
    """Raise `SetupError` if the worker got a model's weights without a watched loader."""
    for number, (model, load) in enumerate(models_of(worker.vllm_config)):
        if load.load_format == "dummy" or model.model in seen:
            continue
        is_drafter = number > 0
        if is_drafter and not worker.get_draft_model():  # Only the last stage has the drafter.
            continue
        raise _unknowable(f"this worker class loads {model.model!r} unseen", "use vLLM's own")


def _local_folders(config: VllmConfig) -> list[Path]:
    paths = (Path(model.model) for model, load in models_of(config) if load.load_format != "dummy")
    return [path.absolute() for path in paths if path.is_dir()]


def _local_side_files(config: VllmConfig) -> list[Path]:
    """The side files of local models. vLLM reads some for its config, before there is a worker."""
    files = []
    for folder in _local_folders(config):
        files += side_files(folder)
    return files + scales_of(config)


def scales_of(config: VllmConfig) -> list[Path]:
    """The file of the media encoder's FP8 scales, in a list that is empty if there is none."""
    path = getattr(config.model_config.multimodal_config, "mm_encoder_fp8_scale_path", None)
    return [Path(path).absolute()] if path else []


def _add_other_files(reads: WeightReads, worker: Any) -> None:
    """Add the files that decide a loaded model's KV, but that no loader reads."""
    config = worker.vllm_config
    folders = [file.parent for files in reads.sets for file in files]
    for _, load in models_of(config):
        # This format prefers its own cache in `np/` to the files that the cache was made from.
        if load.load_format == "npcache":
            reads.add(file for folder in set(folders) for file in folder.glob("np/*"))
    for folder in dict.fromkeys(folders + _local_folders(config)):
        reads.add_side_files(folder)
    reads.add(scales_of(config))
    reads.add_code(_code_files(worker.get_model()))


def _code_files(model: Any) -> list[str]:
    """The source files of a model's modules, other than those of the `_FRAMEWORKS`."""
    files = []
    for name in {type(part).__module__ for part in model.modules()}:
        package = name.partition(".")[0]
        if package in _FRAMEWORKS:
            continue
        if file := getattr(sys.modules.get(name), "__file__", None):
            files.append(file)
    return files
