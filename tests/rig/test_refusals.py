"""Engines that kvtier cannot serve exactly are refused by name."""

from contextlib import nullcontext

import pytest
from vllm.config import KVEventsConfig, KVTransferConfig
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole

from kvtier.kv_connector import KVTierConnector
from kvtier.kv_connector._siblings import refuse_split_hits
from kvtier.kv_connector._vllm.cache_groups import read_shape
from kvtier.kv_connector._vllm.event_privacy import refuse_open_stream
from kvtier.tiering import SetupError
from kvtier.tiering._registry import parse_settings

from . import releases, shapes

LASTING = {"disk_path": "/var/kv", "disk_size": "1GiB"}

pytestmark = pytest.mark.every_release


@pytest.mark.parametrize(
    ("section", "field", "value", "name"),
    [
        ("parallel_config", "prefill_context_parallel_size", 2, "prefill context parallelism"),
        ("cache_config", "use_replayssm", True, "ReplaySSM"),
        ("caches", "hisparse_host_num_blocks", 8, "HiSparse"),
        ("group", "enable_kv_transfer", False, "keeps from connectors"),
    ],
)
def test_what_cannot_be_served_is_refused_by_name(section, field, value, name):
    config = shapes.engine_config(setup := shapes.Setup(), 0)
    caches, _ = shapes.cache_config(setup, config, 0)
    assert read_shape(config, caches).alignment == 16
    parts = {"caches": caches, "group": caches.kv_cache_groups[0]}
    setattr(parts.get(section) or getattr(config, section), field, value)
    with pytest.raises(SetupError, match=name):
        read_shape(config, caches)


@pytest.mark.parametrize(
    ("stream", "refused"),
    [
        ({}, "endpoint='tcp://"),
        ({"endpoint": "tcp://127.0.0.1:5600"}, "endpoint='tcp://127.0.0.1:5600'"),
        ({"endpoint": "ipc://@kv"}, "endpoint='ipc://@kv'"),
        ({"endpoint": "ipc:///kv", "replay_endpoint": "tcp://127.0.0.1:6600"}, "replay_endpoint="),
        ({"endpoint": "ipc:///kv", "replay_endpoint": "ipc:///kv-replay"}, None),
        ({"publisher": "null"}, None),
        ({"enable_kv_cache_events": False, "publisher": "zmq"}, None),
    ],
)
def test_a_stream_of_vllms_that_others_could_read_must_be_allowed(stream, refused):
    config = shapes.engine_config(shapes.Setup(), 0)
    config.kv_events_config = KVEventsConfig(**{"enable_kv_cache_events": True} | stream)
    keyed = {"events_endpoint": "tcp://127.0.0.1:5557", "events_key_file": "/etc/events.key"}
    for settings in {}, keyed, {"allow_unencrypted": ["remote"]}:
        with pytest.raises(SetupError, match=refused) if refused else nullcontext():
            refuse_open_stream(config, parse_settings(LASTING | settings))
    refuse_open_stream(config, parse_settings(LASTING | {"allow_unencrypted": ["events"]}))
    refuse_open_stream(config, parse_settings({"host_size": "1GiB"}))


def test_the_connector_refuses_an_open_stream_of_vllms():
    config = shapes.engine_config(setup := shapes.Setup(), 0)
    caches, _ = shapes.cache_config(setup, config, 0)
    config.kv_transfer_config = KVTransferConfig(
        kv_connector="KVTierConnector", kv_role="kv_both", kv_connector_extra_config=LASTING
    )
    config.kv_events_config = KVEventsConfig(enable_kv_cache_events=True)
    with pytest.raises(SetupError, match="cannot encrypt that stream"):
        KVTierConnector(config, KVConnectorRole.SCHEDULER, caches)


def test_a_manager_with_its_own_rule_for_hits_is_refused_by_name():
    config = shapes.engine_config(setup := shapes.Setup(("reference window",)), 0)
    with pytest.raises(SetupError, match="RSWAManager"):
        read_shape(config, shapes.cache_config(setup, config, 0)[0])


def test_a_drafter_always_has_lookahead_hashes():
    config = shapes.engine_config(setup := shapes.Setup(eagle=True), 0)
    caches, _ = shapes.cache_config(setup, config, 0)
    assert KVTierConnector.supports_lookahead_block_hashes(None)
    assert read_shape(config, caches).lookahead == 1
    if releases.IS_0_34:  # There, a setting or another connector can turn them off.
        config.num_hash_lookahead_tokens = 0
        with pytest.raises(SetupError, match=r"without lookahead block hashes on vLLM 0\.34"):
            read_shape(config, caches)


def test_a_model_that_reads_weights_unseen_on_0_34_is_refused_there():
    config = shapes.engine_config(setup := shapes.Setup(), 0)
    caches, _ = shapes.cache_config(setup, config, 0)
    refusal = pytest.raises(SetupError, match=r"Jina Embeddings 5 on vLLM 0\.34")
    with pytest.MonkeyPatch.context() as patch, refusal if releases.IS_0_34 else nullcontext():
        patch.setattr(type(config.model_config), "architectures", ["JinaEmbeddingsV5Model"])
        read_shape(config, caches)


def test_recurrent_state_is_refused_with_speculation_only_on_several_stages():
    for stages in (1, 2):
        setup = shapes.Setup(("full", "recurrent"), pp=stages, eagle=True)
        caches, _ = shapes.cache_config(setup, config := shapes.engine_config(setup, 0), 0)
        with pytest.raises(SetupError, match="recurrent") if stages > 1 else nullcontext():
            assert read_shape(config, caches).sparse


def test_a_split_hit_is_refused_also_in_a_nested_connector():
    def multi(*children, **settings):
        settings["connectors"] = children
        return {"kv_connector": "MultiConnector", "kv_connector_extra_config": settings}

    ours = {"kv_connector": "KVTierConnector"}
    refuse_split_hits(multi(multi(ours)))
    with pytest.raises(SetupError, match="load_policy=range_aware"):
        refuse_split_hits(multi(multi(ours, load_policy="range_aware")))


def test_the_ranks_share_of_a_block_is_in_the_fingerprint(start, monkeypatch):
    def fingerprint(**changes):
        return start(shapes.Setup(("mla",), tp=4, **changes)).cache.engine.identity.fingerprint

    seen = [fingerprint(dcp=1), fingerprint(dcp=2), fingerprint(dcp=4)]
    usual = shapes.engine_config

    def interleaved(*args):
        config = usual(*args)
        config.parallel_config.cp_kv_cache_interleave_size = 4
        return config

    monkeypatch.setattr(shapes, "engine_config", interleaved)
    assert fingerprint(dcp=1) == seen[0]
    assert len({*seen, fingerprint(dcp=2)}) == 4
