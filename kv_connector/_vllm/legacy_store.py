"""Recognises a store of kvtier's first release, whose fingerprint was made of other facts."""

import json
from collections.abc import Mapping, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from vllm.config import ModelConfig, VllmConfig

from ...tiering._config import format_size
from ...tiering._disk.folders import differences
from ...tiering._runtime import log
from ...tiering._scheduler import Identity, identify
from .._weights.digests import THREADS, Digests, hub_link, hub_name, is_intact_blob
from .._weights.folders import hub_commit, join_digests, locate, weight_files
from .._weights.reads import Weights
from .loading import digests_for, models_of, scales_of
from .settings import plain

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
    fingerprint, so it is recognised only once, and no two engines that look alike share a shard.
    """
    owners = {
        name: {notes.get("fingerprint", name) for notes in markers} - {name}
        for name, markers in stores.items()
    }
    if identity.fingerprint in stores:
        return identity.fingerprint
    if taken := [name for name in sorted(stores) if identity.fingerprint in owners[name]]:
        return taken[0]
    if (facts := _without_files(config, identity.facts)) is None:
        return identity.fingerprint
    alike = [name for name in stores if not owners[name] and _may_match(stores[name], facts)]
    if not alike:
        return identity.fingerprint
    with ThreadPoolExecutor(THREADS, "kvtier-digest") as threads:
        files = _Files(digests_for(config), weights, threads)
        try:
            files.add_to(facts, config)
            if (name := identify("", facts).fingerprint) not in alike or not files.were_covered():
                return identity.fingerprint
        except OSError:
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
        facts[part]["config"] = plain(model.hf_config.to_dict())
        settings = json.dumps(facts[part]["config"])
        if any(f'"{kind}"' in settings for kind in ("longrope", "su", "dynamic")):
            facts[part]["max_model_len"] = model.max_model_len
        if loader == "dummy":
            facts[part]["weights"] = f"random, from seed {facts[part].pop('seed', None)}"
        else:
            ignored = plain(config.load_config.ignore_patterns)
            facts[part]["files"] = {"read": _LOADERS[loader], "ignored": ignored}
    return facts


class _Files:
    """The release's names for files, and which of the workers' files those left out."""

    def __init__(self, digests: Digests, weights: Sequence[Weights], threads: Executor) -> None:
        self._digests = digests
        self._threads = threads
        self._left = {(Path(path), name) for each in weights for path, name in each.files.items()}
        self._known = {path: bytes.fromhex(name) for path, name in self._left if "/" not in name}
        self._commits: tuple[str, ...] = ()

    def add_to(self, facts: dict[str, Any], config: VllmConfig) -> None:
        for part, (model, _) in zip(("model", "drafter"), models_of(config), strict=False):
            if "files" in facts[part]:
                facts[part]["weights"] = self._weights(model)
        for scales in scales_of(config):
            facts["media"]["scales"] = self._content(scales)

    def were_covered(self) -> bool:
        """A blob that is newer than its link was only copied, if it still is what its name says."""
        left = [item for item in self._left if not item[1].startswith(self._commits)]
        if not all((hub_link(path) or "").startswith(self._commits) for path, _ in left):
            return False
        _announce([path for path, _ in left])
        return all(self._threads.map(lambda item: is_intact_blob(*item), left))

    def _weights(self, model: ModelConfig) -> str:
        if not (path := locate(model.model_weights or model.model, model.revision)):
            raise FileNotFoundError(model.model)
        if commit := hub_commit(path, hub_link):
            self._commits += (f"{commit}/",)
            return f"commit {commit}"
        return f"content {self._content(path)}"

    def _content(self, path: Path) -> str:
        files = weight_files(path)
        known = self._known
        _announce(rest := [file for file in files if file not in known])
        known.update(self._threads.map(lambda file: (file, self._digests.of(file).value), rest))
        self._left -= {(f, name) for f in files for name in (known[f].hex(), hub_name(f))}
        return join_digests(path, {file: known[file] for file in files}).hex()


def _announce(files: Sequence[Path]) -> None:
    if size := sum(file.stat().st_size for file in files):
        log.info("kvtier: hashing %s to recognise an earlier release's store", format_size(size))
