"""All that differs between the supported releases of vLLM, in one module for each."""

from importlib import import_module
from typing import cast

from ..._version import vllm_release
from .base import CacheGroup, Release

__all__ = ["CacheGroup", "release"]

_MODULE = "v" + vllm_release().replace(".", "_")
release = cast(Release, import_module(f".{_MODULE}", __name__))
"""The installed release's module."""
