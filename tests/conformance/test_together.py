"""Any number of tiers, with sinks of either kind, work together.

The disk and the example each have a `Sink`. The bucket has a `RequestSink` with spans of 256
tokens, and the tier in `span_tier.py` one with spans of 48.
"""

import numpy as np
import pytest

from examples.folder_tier.spec import FolderSpec
from kvtier.tiering._disk.spec import DiskSpec
from kvtier.tiering._remote.spec import RemoteSpec
from kvtier.tiering._runtime.receipts import problems_in
from tests import stores
from tests.rig.moves import job, served
from tests.rig.purges import kv_words

from .kinds import BLOCK_BYTES, BLOCK_TOKENS, ROOMY, registered
from .span_tier import SpanSpec
from .trial import NOTICE_SECONDS, ask, engine_setup, new_rig, purge

READABLE = (DiskSpec, FolderSpec, RemoteSpec)
STRIDE = 768  # The spans of both request sinks end at its multiples.
SALT = "a tenant's salt"


@pytest.fixture
def settings_of(tmp_path):
    def settings_of(*kinds):
        settings = {}
        for kind in kinds:
            (tmp_path / kind.name).mkdir(exist_ok=True)
            settings |= kind.trial_settings(tmp_path / kind.name, 2 * ROOMY)
        return settings

    with registered(FolderSpec, SpanSpec):
        yield settings_of


@pytest.fixture
def spans(tmp_path):
    return tmp_path / SpanSpec.name / "spans"


def assert_each_tier_has(tokens, settings_of, spans):
    for kind in READABLE:
        with stores.open_store(host_blocks=128, **settings_of(kind)) as store:
            assert stores.read_back(store, tokens, SALT) == len(tokens), kind.name
    content = spans.read_bytes()
    keys = stores.kv(tokens)[0, 0]
    for start in range(0, len(tokens), BLOCK_TOKENS):
        assert keys[start : start + BLOCK_TOKENS].tobytes() in content, f"token {start}"


def test_a_script_fills_every_tier_through_a_smaller_host_tier(settings_of, spans):
    tokens = stores.sequence(4 * STRIDE)  # 192 blocks.
    with stores.open_store(host_blocks=128, **settings_of(*READABLE, SpanSpec)) as store:
        store.insert(tokens, *stores.kv(tokens), salt=SALT)
        assert store.flush()
    assert_each_tier_has(tokens, settings_of, spans)


def test_a_script_that_appends_fills_every_tier(settings_of, spans):
    tokens = stores.sequence(4 * STRIDE)
    kv = stores.kv(tokens)
    with stores.open_store(host_blocks=128, **settings_of(*READABLE, SpanSpec)) as store:
        with store.appender(salt=SALT) as sequence:
            for start in range(0, len(tokens), 100):
                sequence.append(tokens[start : start + 100], *kv[:, :, start : start + 100])
        assert store.flush()
    assert_each_tier_has(tokens, settings_of, spans)


def test_one_tier_that_cannot_erase_fails_a_purge_and_stops_no_other(settings_of, tmp_path):
    tokens = stores.sequence(STRIDE)
    with stores.open_store(host_blocks=128, **settings_of(*READABLE, SpanSpec)) as store:
        store.insert(tokens, *stores.kv(tokens), salt=SALT)
        assert store.flush()
        assert all(stores.traces(tmp_path / kind.name, tokens, SALT) for kind in READABLE)
        with pytest.raises(RuntimeError, match=r"not complete: [^;]*: the spans cannot be erased$"):
            store.purge(SALT)
    assert stores.traces(tmp_path, tokens, SALT) == ["spans"]


def test_an_engine_fills_every_tier_and_gets_a_receipt_from_each(settings_of, spans, tmp_path):
    length = 2 * STRIDE  # 96 blocks, which is more than the host tier holds.
    blocks = length // BLOCK_TOKENS

    def engine(*kinds):
        sizes = {"longest": length + 64, "device_blocks": blocks + 8, "host_blocks": 64}
        return new_rig(engine_setup("full", settings_of(*kinds), **sizes), tmp_path / "engines")

    with engine(*READABLE, SpanSpec) as rig:
        rig.world.pass_time(NOTICE_SECONDS)
        rig.run(computed := job(0, length + 7, salt=SALT))
        receipts = ask(rig, "drain")
        words = kv_words(rig, [computed])
    assert problems_in(receipts) is None
    assert len({receipt.place for receipt in receipts}) == len(receipts) == 4

    in_spans = np.frombuffer(spans.read_bytes(), np.uint64).reshape(-1, BLOCK_BYTES // 8)
    assert len(np.intersect1d(in_spans[:, 0], words)) == blocks
    for kind in READABLE:
        with engine(kind) as rig:
            rig.world.pass_time(NOTICE_SECONDS)
            moved = served(rig, job(0, length + 7, salt=SALT))
        assert moved[f"hit_tokens:{kind.name}"] == length, kind.name

    with engine(*READABLE, SpanSpec) as rig:
        rig.world.pass_time(NOTICE_SECONDS)
        receipts = purge(rig, SALT)
    assert problems_in(receipts) == "the spans cannot be erased"
    assert sorted(each.amount for each in receipts if each.amount) == [
        length // 256,
        blocks,
        blocks,
    ]
