"""Hooks on a worker's model loading, which comes long before vLLM builds the connector."""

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
from typing import Any

from vllm import envs
from vllm.config import LoadConfig, ModelConfig, VllmConfig
from vllm.model_executor import model_loader
from vllm.model_executor.model_loader import default_loader, runai_streamer_loader
from vllm.model_executor.model_loader.utils import get_draft_load_config

from ...tiering._config import SetupError
from ...tiering._contract import Settings
from ...tiering._runtime import log
from .._weights.digests import Digests
from .._weights.reads import WeightReads, Weights, side_files
from .cache_groups import refuse_by_config
from .event_privacy import refuse_open_stream
from .releases import release

_WATCHED = (
    model_loader.DefaultModelLoader,
    model_loader.RunaiModelStreamerLoader,
    model_loader.ShardedStateLoader,
)
# Any other code that a model is made of counts as part of its weights.
_FRAMEWORKS = {"vllm", "torch", "kvtier", *sys.stdlib_module_names}

# For the connector to fetch, by the engine's `instance_id`.
_loaded: dict[str, Callable[[], Weights]] = {}


def log_like_vllm() -> None:
    theirs = logging.getLogger("vllm")
    if theirs.handlers and not log.handlers:
        log.handlers = list(theirs.handlers)
        log.propagate = False
        log.setLevel(theirs.level)


@functools.cache
def _has_entry_point() -> bool:
    return bool(metadata.entry_points(group="vllm.general_plugins", name="kvtier"))


def require_plugin() -> None:
    """Nothing else of kvtier's runs in a spawned worker before the weights load."""
    if not _has_entry_point():
        reason = "only kvtier's plugin sees them load, and its entry point is not installed"
        raise _unknowable(reason, "install kvtier with pip")
    if envs.VLLM_PLUGINS is not None and "kvtier" not in envs.VLLM_PLUGINS:
        raise _unknowable("only kvtier's plugin sees them load", "add kvtier to VLLM_PLUGINS")


def watch_loading(worker: Any, settings: Settings) -> None:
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
                _note_the_rest(reads, worker)
                _loaded[config.instance_id] = reads.finish

    worker.load_model = load_watched


def loaded_weights(config: VllmConfig, lasting: bool) -> Weights:
    """Blocks until the weights are hashed. They matter only if blocks outlive the engine."""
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
    return int(digits) / 1e9 if digits.isdigit() and len(digits) > 18 else time.time()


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
        if "://" in (source := model.model_weights or "") and load.load_format != "dummy":
            reason = f"those at {source!r} can change without a trace"
            raise _unknowable(reason, "download them and serve the folder")


def _unknowable(reason: str, fix: str) -> SetupError:
    return SetupError(
        f"kvtier: stored blocks are tied to the weights, but {reason}: {fix}, or remove"
        " disk_path, remote_url and pool"
    )


@contextlib.contextmanager
def _watching(reads: WeightReads, config: VllmConfig) -> Iterator[set[str]]:
    """Gives the names of the models whose files were seen."""
    seen: set[str] = set()
    # Every watched loader hands its final list of files to one of these functions.
    readers: list[tuple[Any, str, str]] = [
        (module, name, "hf_weights_files")
        for module in (default_loader, runai_streamer_loader)
        for name in vars(module)
        if name.endswith("_weights_iterator")
    ]
    readers.append((model_loader.ShardedStateLoader, "iterate_over_files", "paths"))

    def noting(read: Callable[..., Any], parameter: str) -> Callable[..., Any]:
        @functools.wraps(read)
        def noted(*args: Any, **kwargs: Any) -> Any:
            reads.note(files := inspect.signature(read).bind(*args, **kwargs).arguments[parameter])
            for folder in {Path(file).absolute().parent for file in files}:
                reads.watch(side_files(folder))
            return read(*args, **kwargs)

        return noted

    def checking(load_weights: Callable[..., None]) -> Callable[..., None]:
        def checked(loader: Any, model: Any, model_config: ModelConfig) -> None:
            before = len(reads.sets)
            # Flint reads this file itself, and leaves the loader's iterator unstarted.
            reads.note(filter(None, (getattr(m, "gguf_path", None) for m in model.modules())))
            load_weights(loader, model, model_config)
            if len(reads.sets) == before and list(model.parameters()):
                reason = f"{type(model).__name__} reads {model_config.model!r} without the loader"
                raise _unknowable(reason, "serve a checkpoint that vLLM's loader reads")
            seen.add(model_config.model)

        return checked

    reads.watch(_local_side_files(config), started_at(config))
    with contextlib.ExitStack() as hooks:
        for owner, name, parameter in readers:
            hooks.callback(setattr, owner, name, read := getattr(owner, name))
            setattr(owner, name, noting(read, parameter))
        for loader in _WATCHED:
            hooks.callback(setattr, loader, "load_weights", loader.load_weights)
            setattr(loader, "load_weights", checking(loader.load_weights))  # noqa: B010
        yield seen
    reads.watch(_local_side_files(config), started_at(config))  # For any that are new.


def _require_seen(worker: Any, seen: set[str]) -> None:
    for drafts, (model, load) in enumerate(models_of(worker.vllm_config)):
        unseen = load.load_format != "dummy" and model.model not in seen
        if unseen and (not drafts or worker.get_draft_model()):  # Only the last stage has one.
            raise _unknowable(f"this worker class loads {model.model!r} unseen", "use vLLM's own")


def _local_folders(config: VllmConfig) -> list[Path]:
    paths = (Path(model.model) for model, load in models_of(config) if load.load_format != "dummy")
    return [path.absolute() for path in paths if path.is_dir()]


def _local_side_files(config: VllmConfig) -> list[Path]:
    """vLLM reads some of them as it makes its config, before there is a worker."""
    return [*(f for path in _local_folders(config) for f in side_files(path)), *scales_of(config)]


def scales_of(config: VllmConfig) -> list[Path]:
    path = getattr(config.model_config.multimodal_config, "mm_encoder_fp8_scale_path", None)
    return [Path(path).absolute()] if path else []


def _note_the_rest(reads: WeightReads, worker: Any) -> None:
    config = worker.vllm_config
    folders = [file.parent for files in reads.sets for file in files]
    for _, load in models_of(config):
        if load.load_format == "npcache":  # It prefers these to the files that they were made from.
            reads.note(file for folder in {*folders} for file in folder.glob("np/*"))
    for folder in dict.fromkeys(folders + _local_folders(config)):
        reads.note_side_files(folder)
    reads.note(scales_of(config))
    names = {type(part).__module__ for part in worker.get_model().modules()}
    modules = (sys.modules.get(n) for n in names if n.partition(".")[0] not in _FRAMEWORKS)
    reads.note_code(file for module in modules if (file := getattr(module, "__file__", None)))
