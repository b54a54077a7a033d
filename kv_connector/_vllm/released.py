"""Recognises a store of the first release, whose fingerprint was made of other facts."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from vllm.config import ModelConfig, VllmConfig

from ...tiering._disk.folders import differences
from ...tiering._runtime.stats import log
from ...tiering._scheduler.manager import identify
from ...tiering._scheduler.workers import Identity
from .._weights.digests import Digests, hub_name
from .._weights.folders import digest_folder, hub_commit, locate, weight_files
from .._weights.reads import Weights
from .facts import plain
from .loading import digests_for, models_of

_LOADERS = {
    **dict.fromkeys(("auto", "hf", "safetensors", "fastsafetensors"), "usual"),
    **dict.fromkeys(("instanttensor", "runai_streamer"), "usual"),
    **dict.fromkeys(("sharded_state", "runai_streamer_sharded"), "sharded"),
    **{name: name for name in ("mistral", "pt", "npcache")},
}
_FROM_FILES = {"model.weights", "drafter.weights", "media.scales"}

Stores = Mapping[str, Sequence[Mapping[str, Any]]]
"""By the fingerprint in their names, what the markers of the folders on disk say."""


def store_name(
    config: VllmConfig, identity: Identity, weights: Sequence[Weights], stores: Stores
) -> str:
    """The fingerprint in the names of this engine's folders.

    A released store keeps its name, which seeds its checksums. Its markers then get the new
    fingerprint, so it is recognised only once, and by only one of the engines that look alike.
    """
    owners = {
        name: {notes.get("fingerprint", name) for notes in markers} - {name}
        for name, markers in stores.items()
    }
    if identity.fingerprint in stores:
        return identity.fingerprint
    if taken := [name for name in sorted(stores) if owners[name] == {identity.fingerprint}]:
        return taken[0]
    if (facts := _without_files(config, identity.facts)) is None:
        return identity.fingerprint
    alike = [name for name in stores if not owners[name] and _may_match(stores[name], facts)]
    if not alike or not _add_files(config, facts, weights):
        return identity.fingerprint
    if (name := identify("", facts).fingerprint) not in alike:
        return identity.fingerprint
    log.info("kvtier: the store %s was written by an earlier release, and is kept", name)
    return name


def _may_match(markers: Sequence[Mapping[str, Any]], facts: dict[str, Any]) -> bool:
    """A damaged marker says nothing, and its store must open all the same."""
    found = (differences(notes["facts"], facts) if notes else [] for notes in markers)
    return any({name for name, *_ in each} <= _FROM_FILES for each in found)


def _without_files(config: VllmConfig, current: dict[str, Any]) -> dict[str, Any] | None:
    """None if this engine's bytes depend on something that the release did not look at."""
    facts: dict[str, Any] = json.loads(json.dumps(current))
    del facts["weights"]
    for stage in facts["stages"].values():
        del stage["tensors"], stage["config"]
        if stage.pop("unusual"):
            return None
    loader = str(config.load_config.load_format)
    if loader != "dummy" and loader not in _LOADERS:
        return None
    for part, (model, _) in zip(("model", "drafter"), models_of(config), strict=False):
        settings = json.dumps(facts[part]["config"])
        if any(f'"{kind}"' in settings for kind in ("longrope", "su", "dynamic")):
            facts[part]["max_model_len"] = model.max_model_len
        if loader == "dummy":
            facts[part]["weights"] = f"random, from seed {facts[part].pop('seed', None)}"
        else:
            ignored = plain(config.load_config.ignore_patterns)
            facts[part]["files"] = {"read": _LOADERS[loader], "ignored": ignored}
    return facts


def _add_files(config: VllmConfig, facts: dict[str, Any], weights: Sequence[Weights]) -> bool:
    """False unless the release's digests covered every file that any worker has read."""
    digests, covered = digests_for(config), dict[str, str]()
    read = {item for each in weights for item in each.files.items()}
    try:
        for part, (model, _) in zip(("model", "drafter"), models_of(config), strict=False):
            if "files" in facts[part]:
                facts[part]["weights"] = _model_weights(model, digests, read, covered)
        media = config.model_config.multimodal_config
        if media and media.mm_encoder_fp8_scale_path:
            scales = Path(media.mm_encoder_fp8_scale_path).absolute()
            facts["media"]["scales"] = _content(scales, digests, covered)
    except OSError:
        return False
    return read <= covered.items()


def _model_weights(
    model: ModelConfig, digests: Digests, read: set[tuple[str, str]], covered: dict[str, str]
) -> str:
    if not (path := locate(model.model_weights or model.model, model.revision)):
        raise FileNotFoundError(model.model)
    if commit := hub_commit(path):
        covered.update(item for item in read if item[1].startswith(f"{commit}/"))
        return f"commit {commit}"
    return f"content {_content(path, digests, covered)}"


def _content(path: Path, digests: Digests, covered: dict[str, str]) -> str:
    for file in weight_files(path):
        covered[str(file)] = hub_name(file) or digests.of(file).value.hex()
    return digest_folder(path, digests).hex()
