"""vLLM's connector interface, and the order in which the engine calls it."""

import dataclasses
import inspect
import re
import time
from pkgutil import resolve_name

import pytest

from tests.releases import is_at_least

from .support import (
    CACHE_MANAGER,
    SCHEDULER,
    assert_in_order,
    assert_same,
    methods_with,
    parameters,
    release,
    source_of,
)

BASE = "vllm.distributed.kv_transfer.kv_connector.v1.base"
# The methods whose defaults are right for kvtier, by the reason.
INHERITED = {
    "vLLM's own bookkeeping": """
        bind_connector_metadata bind_gpu_block_pool bind_kv_cache_manager clear_connector_metadata
        has_connector_metadata role""",
    "another method takes their place": """
        get_block_ids_with_load_errors get_finished get_kv_connector_kv_cache_events
        register_finished_partial_tail set_xfer_handshake_metadata""",
    "kvtier needs no such notice": """
        finish_forward on_kv_cache_ready reset_capture_state set_host_xfer_buffer_ops""",
    "the default is true of kvtier": """
        get_finished_count get_loaded_kv_cache_group_ids get_loaded_kv_cache_group_ids_for_prefix
        get_mem_pool_context get_required_kvcache_layout has_pending_block_frees
        requests_sliding_window_replay requires_piecewise_for_cudagraph
        supports_divergent_local_hybrid_hits supports_sleep_mode""",
    "vLLM refuses a process checkpoint first": "checkpoint_prepare checkpoint_restore",
    "kvtier refuses load_policy=range_aware": """
        get_loadable_window_group_ids load_range_alignment supports_load_range
        update_state_after_alloc_for_range""",
}
# The first release that has each of the methods that kvtier overrides and an older one lacks.
SINCE = {
    "only_restores_canonical_kv": "0.35",
    "supports_transfer_polling": "0.35",
    "has_unordered_loads": "0.36",
    "supports_checkpoint": "0.36",
}


def public(owner):
    return {name: member for name, member in vars(owner).items() if not name.startswith("_")}


def interface():
    base = resolve_name(BASE)
    return public(base.KVConnectorBase_V1) | public(base.SupportsHMA)


def overrides():
    return public(resolve_name("kvtier.kv_connector._connector:KVTierConnector"))


def test_every_method_of_a_connector_is_implemented_or_left_for_a_reason():
    ours = {name for name in overrides() if is_at_least(SINCE.get(name, "0"))}
    inherited = " ".join(INHERITED.values()).split()
    assert_same(interface().keys() - inherited, ours, "connector method {}")


def test_each_override_takes_what_vllm_passes():
    def count(member):
        function = member.fget if isinstance(member, property) else member
        return type(member), len(parameters(getattr(function, "__func__", function)))

    theirs = interface()
    # This one passes on whatever it is given.
    ours = {name: member for name, member in overrides().items() if name != "build_prom_metrics"}
    changed = [
        f"connector method {name} has another signature"
        for name, member in ours.items()
        if name in theirs and count(member) != count(theirs[name])
    ]
    assert not changed, "\n".join(changed)


def test_take_events_is_called_once_for_each_step_after_its_loads_are_reported():
    assert source_of(SCHEDULER).count("self.connector.take_events()") == 1
    assert_in_order(
        f"{SCHEDULER}.update_from_output", "_update_from_kv_xfer_finished", "connector.take_events"
    )


def test_the_failure_policy_is_read_after_the_connector_is_built():
    assert_in_order(f"{SCHEDULER}.__init__", "create_connector", ".kv_load_failure_policy")


def test_the_scheduler_looks_a_request_up_just_before_it_asks_the_connector():
    names = parameters(resolve_name(f"{CACHE_MANAGER}.get_computed_blocks"))
    assert_same(names, ["request", "max_cache_hit_length"], "parameter {} of get_computed_blocks")
    assert ".get_computed_blocks(" in source_of(f"{SCHEDULER}._get_local_prefix_cache_hit")
    assert source_of(SCHEDULER).count("connector.get_num_new_matched_tokens(") == 1
    assert_in_order(
        f"{SCHEDULER}.schedule", "_get_local_prefix_cache_hit(", "get_num_new_matched_tokens("
    )


def test_room_for_any_connectors_load_is_made_by_the_method_that_is_hooked():
    assert_in_order(
        f"{CACHE_MANAGER}.allocate_slots",
        "self.coordinator.allocate_new_computed_blocks(\n                request_id=",
        "new_computed_blocks=new_computed_block_list,\n                num_local_computed_tokens=",
    )


def test_a_pause_ends_by_the_method_that_is_hooked():
    assert_in_order(
        "vllm.v1.engine.core:EngineCore.resume_scheduler", "set_pause_state(PauseState.UNPAUSED)"
    )


def test_only_a_pause_or_a_sleep_resets_by_the_method_that_is_hooked():
    core = resolve_name("vllm.v1.engine.core")
    callers = methods_with("vllm.v1.engine.core:EngineCoreProc", r"\._reset_caches\(")
    assert "self.reset_prefix_cache(" in inspect.getsource(core.EngineCore._reset_caches)
    pauses = {name for name in callers if "pause" in name}
    assert pauses, "a pause no longer resets through _reset_caches"
    assert_same(callers - pauses, ["release_kv_cache_memory"], "caller of _reset_caches {}")


def test_kvtier_can_have_a_second_lookup_after_a_failed_load():
    """Each reason for which vLLM skips a connector's hit is meant, or the adapter undoes it."""

    class Written:
        pass

    release().allow_another_load(request := Written())
    read = re.findall(r"self\.(\w+)", source_of("vllm.v1.request:Request.skip_reading_external_kv"))
    known = ["prefix_cache_hit_limit", *vars(request)]
    assert_same(read, known, "reason to skip a connector's hit, Request.{}")


def test_the_connector_is_called_before_blocks_are_written_exactly_where_the_adapter_says():
    step = source_of("vllm.v1.worker.gpu.model_runner:GPUModelRunner.execute_model")
    before_writing = step[: step.index("self.update_requests(")]
    is_called = "kv_connector.handle_preemptions(" in before_writing
    message = f"CALLS_CONNECTOR_BEFORE_WRITING should be {is_called}"
    assert is_called == release().CALLS_CONNECTOR_BEFORE_WRITING, message


def test_an_engine_says_when_it_goes_idle_and_steps_while_a_connector_has_work():
    assert_in_order(
        "vllm.v1.engine.core:EngineCoreProc._process_input_queue",
        "self.has_work()",
        "self._notify_idle_state_callbacks()",
        "self.input_queue.get(",
    )
    assert "self.connector.has_pending_push_work()" in source_of(f"{SCHEDULER}.has_requests")


def test_an_engine_in_its_callers_process_ends_each_step_with_the_hooked_method():
    assert_in_order(
        "vllm.v1.engine.core_client:InprocClient.get_output",
        "step_fn()",
        "post_step(model_executed=model_executed)",
    )
    assert_in_order(f"{SCHEDULER}.get_request_counts", "len(self.running)", "len(self.waiting)")


@pytest.mark.parametrize(
    "name", ["EngineCore.shutdown", "EngineCoreProc._notify_idle_state_callbacks"]
)
def test_the_engines_hooked_methods_take_no_arguments(name):
    assert_same(parameters(resolve_name(f"vllm.v1.engine.core:{name}")), [], f"{name}({{}})")


def test_an_instance_is_named_by_when_it_was_configured():
    from vllm.config import DeviceConfig, VllmConfig

    from kvtier.kv_connector._vllm.loading import started_at

    before = time.time()
    config = VllmConfig(device_config=DeviceConfig("cpu"))
    after = time.time()
    assert before <= started_at(config) <= after


@pytest.mark.skipif(not is_at_least("0.35"), reason="vLLM 0.34 has no such actions")
def test_every_kv_hint_of_vllms_own_offloading_is_honoured():
    from vllm import SamplingParams
    from vllm.v1.kv_hints import KvHintAction, KvHintsEnvelope
    from vllm.v1.kv_offload.cpu import hints
    from vllm.v1.request import Request

    def is_honoured(kind):
        envelope = KvHintsEnvelope("0.1", "m", [KvHintAction("a", kind, "1", {"lease_id": "talk"})])
        request = Request("r", [1], SamplingParams(), None, kv_hints=envelope)
        return "'talk'" in repr(release().hints_of(request))

    kinds = {value for name, value in vars(hints).items() if name.endswith("_ACTION_TYPE")}
    kinds.discard("cpu.unknown")
    assert_same(kinds, filter(is_honoured, kinds), "KV hint {}")
    parsed = inspect.signature(hints.parse_cpu_actions).return_annotation
    if dataclasses.is_dataclass(parsed):
        known = "releases", "retains", "invalidations", "invalidate_request", "outcomes"
        assert_same((each.name for each in dataclasses.fields(parsed)), known, "hint field {}")
