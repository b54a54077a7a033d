"""How much KV a model has: at once for a known architecture, and otherwise from vLLM."""

import contextlib
import json
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from ._dry_run.ask import ask_vllm
from ._dry_run.messages import Layout, Question
from ._known_models import KNOWN, Config, ModelSize, UnknownError, size_known

__all__ = ["ModelSize", "bytes_per_token", "size_model"]

# vLLM serves float32 checkpoints in 16 bits too, so `auto` does not depend on the config.
_BYTES = {"auto": 2, "float32": 4, "float": 4, "float16": 2, "half": 2, "bfloat16": 2}
_BYTES |= {"fp8": 1, "fp8_e4m3": 1, "fp8_e5m2": 1}
_MODELOPT = "hf_quant_config.json"


def bytes_per_token(model: str, kv_dtype: str = "auto") -> int:
    """The total over all ranks. `model` is a config.json, its folder, or a name on the hub.

    Layers with a sliding window count in full, and recurrent layers not at all: their state does
    not grow with the text. Raises ValueError with a message for the user.
    """
    return size_model(model, kv_dtype).bytes_per_token


def size_model(model: str, kv_dtype: str = "auto") -> ModelSize:
    """As `bytes_per_token`, with the kinds of its layers."""
    try:
        return size_without_vllm(model, kv_dtype)
    except UnknownError as reason:
        layout = layout_from_vllm(model, dtype_flags(kv_dtype), reason)
    if not layout.bytes_per_token:
        raise ValueError(f"cannot size the KV of {model}: it has no attention layers")
    return ModelSize(layout.bytes_per_token, frozenset(group.kind for group in layout.groups))


def size_without_vllm(model: str, kv_dtype: str) -> ModelSize:
    """Raises `UnknownError` or ValueError."""
    value_bytes = _value_bytes(kv_dtype)
    path = _locate(model)
    config = _read(path)
    if (beside := path.with_name(_MODELOPT)).is_file():
        config.setdefault("quantization_config", _read(beside))
    try:
        return size_known(config, value_bytes)
    except ValueError as error:
        raise ValueError(f"cannot size the KV of {model}: {error}") from None


def layout_from_vllm(model: str, flags: Sequence[str], reason: object) -> Layout:
    """For a GPU. `reason` says why the config alone will not do. Raises ValueError."""
    with as_vllm_model(model) as name:
        answer = ask_vllm(Question([name, *flags], name, needs_kvtier=False, elsewhere=True))
    if answer.layout:
        return answer.layout
    assert answer.stop
    problem = answer.stop.message.removeprefix("kvtier: ")
    raise ValueError(f"cannot size the KV of {model} without vLLM, as {reason}; and {problem}")


def dtype_flags(kv_dtype: str) -> list[str]:
    """vLLM's own words for it: only 8 bits are a type of the cache alone."""
    return ["--kv-cache-dtype" if _value_bytes(kv_dtype) == 1 else "--dtype", kv_dtype.lower()]


@contextlib.contextmanager
def as_vllm_model(model: str) -> Iterator[str]:
    """vLLM wants a folder, and a config that names its architecture."""
    path = _locate(model)
    config = _read(path)
    known = KNOWN.get(str(config.get("model_type")))
    if path.name == "config.json" and ("architectures" in config or not known):
        yield str(path.parent.absolute())
        return
    with tempfile.TemporaryDirectory(prefix="kvtier-") as folder:
        named = {"architectures": [known[0]]} if known else {}
        Path(folder, "config.json").write_text(json.dumps(named | config))
        yield folder


def _value_bytes(kv_dtype: str) -> int:
    if (size := _BYTES.get(kv_dtype.lower())) is None:
        raise ValueError(f"{kv_dtype!r} is not a known KV dtype; use one of {', '.join(_BYTES)}")
    return size


def _locate(model: str) -> Path:
    path = Path(model).expanduser()
    if path.is_dir():
        return path / "config.json"
    if path.exists() or path.suffix == ".json" or model.startswith(tuple("./~")):
        return path
    return _from_hub(model)


def _read(path: Path) -> Config:
    try:
        config = json.loads(path.read_bytes())
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON ({error})") from None
    if not isinstance(config, dict):
        raise ValueError(f"{path} is not a model's config.json")
    return config


def _from_hub(name: str) -> Path:
    try:
        from huggingface_hub import hf_hub_download
    except ImportError:
        raise ValueError(
            f"{name} is not a file or folder; to look it up on the hub, install huggingface_hub"
        ) from None
    try:
        path = Path(hf_hub_download(name, "config.json"))
    except Exception as error:  # The hub's and its HTTP library's errors share no base class.
        raise ValueError(
            f"{name} is not a file or folder, and the hub did not give its config"
            f" ({type(error).__name__}); check the name, or give the path of its config.json"
        ) from None
    with contextlib.suppress(Exception):  # Few models have one.
        hf_hub_download(name, _MODELOPT)
    return path
