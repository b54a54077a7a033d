"""How much KV a model has. vLLM is asked, by a dry run of the model's config."""

import contextlib
import json
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, NamedTuple

from typer import Option

from ._dry_run.ask import ask_vllm, has_vllm
from ._dry_run.messages import CacheGeometry, Question

_MODEL_DTYPES = ("auto", "float32", "float", "float16", "half", "bfloat16")
_CACHE_DTYPES = ("fp8", "fp8_e4m3", "fp8_e5m2")
_CONFIG = "config.json"
_QUANTIZATION_CONFIG = "hf_quant_config.json"  # It can choose the type of the KV.
_MOST_CONFIG_BYTES = 64 << 20

BytesPerToken = Annotated[
    int | None,
    Option(min=1, max=1 << 30, help="The KV of one token over all ranks, so vLLM is not asked."),
]


class ModelSize(NamedTuple):
    """The KV of one token over all ranks, and the kinds of layer, if those are known.

    Layers with a sliding window count in full. Recurrent layers do not count, because their state
    does not grow with the text.
    """

    bytes_per_token: int
    kinds: frozenset[str] | None  # The kinds are "full", "window", "chunked" and "recurrent".


def size_model(model: str, kv_dtype: str = "auto") -> ModelSize:
    """Size a config.json, its folder, or a name on the hub. Raises `ValueError` for the user."""
    geometry = geometry_from_vllm(model, dtype_flags(kv_dtype))
    if not geometry.bytes_per_token:
        raise ValueError(f"cannot size the KV of {model}: it has no attention layers")
    kinds = frozenset(group.kind for group in geometry.groups)
    return ModelSize(geometry.bytes_per_token, kinds)


def geometry_from_vllm(model: str, flags: Sequence[str]) -> CacheGeometry:
    """Return the cache that vLLM would plan for a model on a GPU. Raises `ValueError`."""
    with as_vllm_model(model) as folder:
        if not has_vllm():
            raise ValueError(
                f"only vLLM can size the KV of {model}, and it is not installed:"
                " install kvtier[engine], or give --bytes-per-token"
            )
        answer = ask_vllm(Question([folder, *flags], folder, needs_kvtier=False, elsewhere=True))
    if answer.geometry:
        return answer.geometry
    assert answer.stop
    problem = answer.stop.message.removeprefix("kvtier: ")
    raise ValueError(f"cannot size the KV of {model}, so give --bytes-per-token: {problem}")


def dtype_flags(kv_dtype: str) -> list[str]:
    """Turn --kv-dtype into vLLM's flags.

    Only an 8-bit type is set for the cache alone. Any other is set as the model's type, which the
    cache then takes.
    """
    name = kv_dtype.lower()
    if name in _CACHE_DTYPES:
        return ["--kv-cache-dtype", name]
    if name in _MODEL_DTYPES:
        return ["--dtype", name]
    known = ", ".join(_MODEL_DTYPES + _CACHE_DTYPES)
    raise ValueError(f"{kv_dtype!r} is not a known KV dtype; use one of {known}")


@contextlib.contextmanager
def as_vllm_model(model: str) -> Iterator[str]:
    """Yield a folder with the model's config.json, since vLLM takes no file by another name."""
    path = _locate(model)
    _require_config(path)
    if path.name == _CONFIG:
        yield str(path.parent.absolute())
        return
    with tempfile.TemporaryDirectory(prefix="kvtier-") as folder:
        shutil.copyfile(path, Path(folder, _CONFIG))
        quantization = path.with_name(_QUANTIZATION_CONFIG)
        if quantization.is_file():
            shutil.copyfile(quantization, Path(folder, _QUANTIZATION_CONFIG))
        yield folder


def _locate(model: str) -> Path:
    path = Path(model).expanduser()
    if path.is_dir():
        return path / _CONFIG
    if path.exists() or path.suffix == ".json" or model.startswith((".", "/", "~")):
        return path
    return _from_hub(model)


def _require_config(path: Path) -> None:
    """Name a wrong file at once, without the wait for vLLM."""
    try:
        if path.stat().st_size > _MOST_CONFIG_BYTES:
            raise ValueError(f"{path} is too large to be a config.json: give the model's folder")
        data = path.read_bytes()
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None
    try:
        config = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON ({error})") from None
    if not isinstance(config, dict):
        raise ValueError(f"{path} is not a model's config.json")


def _from_hub(name: str) -> Path:
    try:
        from huggingface_hub import hf_hub_download
    except ImportError:
        raise ValueError(
            f"{name} is not a file or folder; to look it up on the hub, install huggingface_hub"
        ) from None
    try:
        path = Path(hf_hub_download(name, _CONFIG))
    except Exception as error:  # The hub's and its HTTP library's errors share no base class.
        raise ValueError(
            f"{name} is not a file or folder, and the hub did not give its config"
            f" ({type(error).__name__}); check the name, or give the path of its config.json"
        ) from None
    with contextlib.suppress(Exception):  # Few models have this file.
        hf_hub_download(name, _QUANTIZATION_CONFIG)
    return path
