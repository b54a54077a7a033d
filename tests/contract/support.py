import inspect
import re
from pathlib import Path
from pkgutil import resolve_name

ROOT = Path(__file__).parents[2]

BLOCK_POOL = "vllm.v1.core.block_pool:BlockPool"
CACHE_MANAGER = "vllm.v1.core.kv_cache_manager:KVCacheManager"
SCHEDULER = "vllm.v1.core.sched.scheduler:Scheduler"
WORKER = "vllm.v1.worker.gpu_worker:Worker"


def release():
    return resolve_name("kvtier.kv_connector._vllm.releases:release")


def source_of(name):
    found = resolve_name(name)
    return inspect.getsource(found.fget if isinstance(found, property) else found)


def parameters(function):
    """Their names, without `self` and the starred ones."""
    listed = inspect.signature(function).parameters.values()
    starred = inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD
    return [each.name for each in listed if each.kind not in starred and each.name != "self"]


def methods_with(name, pattern):
    methods = inspect.getmembers(resolve_name(name), inspect.isfunction)
    return {name for name, method in methods if re.search(pattern, inspect.getsource(method))}


def assert_in_order(name, *texts):
    source = source_of(name)
    missing = [text for text in texts if text not in source]
    assert not missing, f"{name} no longer has {missing}"
    assert sorted(texts, key=source.index) == list(texts), f"{name} has reordered {texts}"


def assert_same(found, known, what):
    """`what` is a description with a place for each name."""
    found, known = set(found), set(known)
    lines = [f"new {what.format(name)}" for name in sorted(found - known)]
    lines += [f"{what.format(name)} is gone" for name in sorted(known - found)]
    assert not lines, "\n".join(lines)
