"""An adapter's blocks go by the weights that the workers have under its path."""

import time

import pytest

from kvtier.kv_connector._weights.adapters import Adapter, Adapters, Loaded
from kvtier.kv_connector._weights.digests import Digests
from kvtier.kv_connector._weights.folders import digest_folder
from kvtier.tiering._runtime.runtime import Runtime
from tests import models


def loaded(number, adapter, *more):
    return Loaded(number, adapter.path.encode(), adapter.fused, *more)


@pytest.fixture
def known(tmp_path):
    return Digests(tmp_path / "known", 0)


@pytest.fixture
def start(known):
    """Each engine starts after the files that are there by then."""

    def start():
        time.sleep(0.03)
        adapters = Adapters(runtime.thread_pool("adapters", 1), known, time.time(), False)
        time.sleep(0.03)
        return adapters

    runtime = Runtime()
    yield start
    runtime.close()


def digest(adapters, adapter):
    return adapters.check(adapter).result(30)


def test_the_released_digest_of_a_folder_stays(tmp_path, known):
    (tmp_path / "model.safetensors.index.json").write_text('{"weight_map": {"a": "a.safetensors"}}')
    (tmp_path / "a.safetensors").write_text("weights")
    (tmp_path / "original").mkdir()
    (tmp_path / "original" / "consolidated.pth").write_text("not read")
    assert digest_folder(tmp_path, known).hex() == "e38b6e1c89889db30745bd76b3fbee85"


@pytest.mark.parametrize(
    "how",
    [
        "another path",
        "the same path",
        "tensors",
        "a number that has other weights",
        "another machine's copy",
        "the other layout",
    ],
)
def test_an_adapter_whose_weights_were_replaced_is_distrusted(tmp_path, start, known, how):
    first, second, bystander = (Adapter(str(models.lora(tmp_path / n, "base", 1))) for n in "abc")
    adapters = start()
    adapters.loaded(loaded(1, first, True, digest_folder(tmp_path / "a", known)))
    adapters.loaded(loaded(2, bystander, True))
    assert digest(adapters, first) and adapters.computed_with(1, first)
    if how == "the same path":
        models.lora(first.path, "base", seed=2)
    if how == "a number that has other weights":
        assert not adapters.computed_with(2, first)
    elif how == "the other layout":
        digest(adapters, first._replace(fused=True))
    else:
        theirs = bytes(16) if how == "another machine's copy" else None
        adapter = second if how == "another path" else first
        adapters.loaded(loaded(1, adapter, how != "tensors", theirs))
    assert not adapters.computed_with(1, first) and digest(adapters, first) is None
    assert adapters.computed_with(2, bystander) and digest(adapters, second)


def test_workers_whose_copy_is_not_the_schedulers_store_nothing(tmp_path, start):
    adapter, adapters = Adapter(str(models.lora(tmp_path / "a", "base"))), start()
    assert digest(adapters, adapter)
    adapters.loaded(loaded(1, adapter, True, bytes(16)))
    assert not adapters.computed_with(1, adapter)


def test_the_same_files_in_the_fused_layout_are_another_adapter(tmp_path, start):
    path = str(models.lora(tmp_path / "a", "base"))
    plain, fused, again = (digest(start(), Adapter(path, each)) for each in (False, True, True))
    assert plain != fused == again


@pytest.mark.parametrize("swap", ["folder", "link"])
def test_an_adapter_swapped_after_the_start_is_not_named_by_its_files(tmp_path, start, known, swap):
    """The engine may have loaded what was there before."""
    kept, new = (models.lora(tmp_path / name, "base") for name in ("kept", "new"))
    adapters, path = start(), tmp_path / "swapped"
    new.rename(path) if swap == "folder" else path.symlink_to(new)
    assert digest(adapters, Adapter(str(kept))) == digest_folder(kept, known)
    assert digest(adapters, Adapter(str(path))) not in (None, digest_folder(path, known))
