"""Recognises a store of kvtier's first release, whose fingerprint was made of other facts.

A *store* is all the disk tier's folders that have one fingerprint in their names. The *facts* are
the values that a fingerprint is a hash of (`facts.py`).
"""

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
from .._weights.digests import THREADS, Digests, hub_name, hub_name_unchecked, is_intact_blob
from .._weights.folders import hub_commit, join_digests, locate, weight_files
from .._weights.reads import Weights
from .loading import digests_for, models_of, scales_of
from .settings import plain

# The first release's name for the way in which each load format reads its files.
_LOADERS = {
    **dict.fromkeys(("auto", "hf", "safetensors", "fastsafetensors"), "usual"),
    **dict.fromkeys(("instanttensor", "runai_streamer"), "usual"),
    **dict.fromkeys(("sharded_state", "runai_streamer_sharded"), "sharded"),
    **{name: name for name in ("mistral", "pt", "npcache")},
}
# The facts that are known only once files have been hashed.
_FROM_FILES = {"model.weights", "drafter.weights", "media.scales"}

Stores = Mapping[str, Sequence[Mapping[str, Any]]]
"""By the fingerprint in their names, what the markers of the folders on disk say."""


def store_name(
    config: VllmConfig, identity: Identity, weights: Sequence[Weights], stores: Stores
) -> str:
    """The fingerprint to use in the names of this engine's folders.

    A store of the first release keeps its name, because that seeds its checksums. The first engine
    to recognise it writes its new fingerprint into the markers. So the store need be recognised
    only once, and two engines that differ only in the newer facts do not share it.
    """
    # By store: the new fingerprints that engines have claimed it for.
    claims = {
        name: {marker.get("fingerprint", name) for marker in markers} - {name}
        for name, markers in stores.items()
    }
    if identity.fingerprint in stores:
        return identity.fingerprint
    for name in sorted(stores):
        if identity.fingerprint in claims[name]:
            return name
    facts = _old_facts_without_files(config, identity.facts)
    if facts is None:
        return identity.fingerprint
    alike = [name for name in stores if not claims[name] and _may_match(stores[name], facts)]
    if not alike:
        return identity.fingerprint
    with ThreadPoolExecutor(THREADS, "kvtier-digest") as threads:
        files = _OldFileFacts(digests_for(config), weights, threads)
        try:
            files.add_to(facts, config)
            name = identify("", facts).fingerprint
            if name not in alike or not files.were_covered():
                return identity.fingerprint
        except OSError:
            return identity.fingerprint
    log.info("kvtier: the store %s was written by an earlier release, and is kept", name)
    return name


def _may_match(markers: Sequence[Mapping[str, Any]], facts: dict[str, Any]) -> bool:
    """Whether some marker agrees with these facts, apart from those that come from files."""
    for marker in markers:
        if not marker:  # A damaged marker says nothing, and its store must open all the same.
            return True
        differing = {name for name, *_ in differences(marker["facts"], facts)}
        if differing <= _FROM_FILES:
            return True
    return False


def _old_facts_without_files(config: VllmConfig, current: dict[str, Any]) -> dict[str, Any] | None:
    """The facts that the first release had for this engine, less those that come from files.

    None if the engine's bytes depend on something that the first release did not look at.
    """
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
            seed = facts[part].pop("seed", None)
            facts[part]["weights"] = f"random, from seed {seed}"
        else:
            ignored = plain(config.load_config.ignore_patterns)
            facts[part]["files"] = {"read": _LOADERS[loader], "ignored": ignored}
    return facts


class _OldFileFacts:
    """Names files as the first release did, and tracks which of the workers' files that misses."""

    def __init__(self, digests: Digests, weights: Sequence[Weights], threads: Executor) -> None:
        self._digests = digests
        self._threads = threads
        # The files that the workers read and no old fact covers yet, each with the workers' name
        # for it.
        self._uncovered = {
            (Path(path), name) for each in weights for path, name in each.files.items()
        }
        # A name with a slash is a commit and a path in it. Any other is a digest.
        self._known_digests = {
            path: bytes.fromhex(name) for path, name in self._uncovered if "/" not in name
        }
        self._commits: tuple[str, ...] = ()  # The old facts' commits, each with a final slash.

    def add_to(self, facts: dict[str, Any], config: VllmConfig) -> None:
        """Add the `_FROM_FILES` facts. Raises `OSError`."""
        for part, (model, _) in zip(("model", "drafter"), models_of(config), strict=False):
            if "files" in facts[part]:
                facts[part]["weights"] = self._name_weights(model)
        for scales in scales_of(config):
            facts["media"]["scales"] = self._name_content(scales)

    def were_covered(self) -> bool:
        """Whether the old facts account for every file that the workers read.

        The workers name a commit's file by its digest if the blob is newer than its symlink. Such a
        blob was only copied, and is covered, if it still has the hash that the hub named it by.
        """
        rest = [
            (path, name) for path, name in self._uncovered if not name.startswith(self._commits)
        ]
        paths = [path for path, _ in rest]
        digests = [name for _, name in rest]
        for path in paths:
            name = hub_name_unchecked(path) or ""
            if not name.startswith(self._commits):
                return False
        _log_hashing(paths)
        return all(self._threads.map(is_intact_blob, paths, digests))

    def _name_weights(self, model: ModelConfig) -> str:
        path = locate(model.model_weights or model.model, model.revision)
        if not path:
            raise FileNotFoundError(model.model)
        if commit := hub_commit(path, hub_name_unchecked):
            self._commits += (f"{commit}/",)
            return f"commit {commit}"
        return f"content {self._name_content(path)}"

    def _name_content(self, path: Path) -> str:
        """The digest of a file or of a folder's weights, which then count as covered."""
        files = weight_files(path)
        known = self._known_digests
        unknown = [file for file in files if file not in known]
        _log_hashing(unknown)
        for file, digest in zip(unknown, self._threads.map(self._digests.of, unknown), strict=True):
            known[file] = digest.value
        for file in files:
            self._uncovered -= {(file, known[file].hex()), (file, hub_name(file))}
        return join_digests(path, {file: known[file] for file in files}).hex()


def _log_hashing(files: Sequence[Path]) -> None:
    if size := sum(file.stat().st_size for file in files):
        log.info("kvtier: hashing %s to recognise an earlier release's store", format_size(size))
