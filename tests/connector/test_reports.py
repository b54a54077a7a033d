"""On a real engine, a report names each of kvtier's own limits. `test_serve.py` has the others."""

import errno
import time
from unittest import mock

import pytest

from kvtier.kv_connector import wait_until_stored
from kvtier.tiering._runtime.waiting import Wait
from tests import models
from tests.inside import Inside
from tests.offline import Offline, connector

pytestmark = [pytest.mark.slow, pytest.mark.soak]


def reports_around(fault, model, settings):
    """The report and the answer for one prompt: when it is new, and from disk under the fault."""
    from vllm import SamplingParams

    from kvtier.tiering._disk.files import DiskStore
    from kvtier.tiering._remote import source

    engine = Offline(model, connector(**settings), max_model_len=700, num_gpu_blocks_override=200)
    extra = {"kv_transfer_params": {"kvtier": {"report": True}}}
    sampling = SamplingParams(temperature=0, max_tokens=2, ignore_eos=True, extra_args=extra)
    read = DiskStore.read

    def ask():
        prompt = {"prompt_token_ids": models.prompt(600)}
        (result,) = engine.llm.generate(prompt, sampling, use_tqdm=False)
        return result.kv_transfer_params["kvtier"], list(result.outputs[0].token_ids)

    def read_badly(*args):
        if fault == "load_failed":
            raise OSError(errno.EIO, "broken")
        time.sleep(3)
        return read(*args)

    def search_slowly(*_):
        yield Wait(seconds=20)

    with (
        mock.patch.object(source, "LOOKUP_SECONDS", 0.1),
        mock.patch.object(source.Search, "run", search_slowly),
    ):
        first = ask()
    for seed in (1, 2):  # The first prefill is slow, so it says little about what computing costs.
        engine.ask(models.prompt(600, seed), max_tokens=1)
    # The first load from a slow drive is what shows that it is slow.
    for _ in range(2 if fault == "too_slow" else 1):
        assert wait_until_stored(engine.llm) and engine.llm.reset_prefix_cache()
        Inside.of(engine.llm).forget()
        with mock.patch.object(DiskStore, "read", read_badly):
            again = ask()
    return first, again


@pytest.mark.parametrize("fault", ["too_slow", "load_failed"])
def test_a_late_bucket_and_a_bad_drive_are_the_reasons(forked, tmp_path, fault):
    (bucket := tmp_path / "bucket").mkdir()
    settings = {"host_size": "4MiB", "flush": "thread", "allow_unencrypted": ["remote"]}
    settings |= {"disk_path": str(tmp_path / "kv"), "disk_size": "16MiB"}
    settings |= {"remote_url": bucket.as_uri(), "remote_size": "64MiB"}
    model = str(models.llama(tmp_path / "model"))
    (first, right), (again, answer) = forked(reports_around, fault, model, settings)
    assert (first["reason"], first["computed"]) == ("late", 600)
    assert (again["reason"], answer) == (fault, right) and again["computed"] > 16
