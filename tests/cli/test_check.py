"""`kvtier check` on JSON, which it judges without vLLM."""

import ast
import errno
import json
import os
import shutil
import socket
from importlib import metadata

import pytest

from kvtier.cli._check.parse_flag import FLAG_KEYS
from kvtier.tiering._config.memory import free_memory
from kvtier.tiering._disk import filesystem
from kvtier.tiering._worker import arena
from kvtier.tiering._worker.arena import Arena
from tests.cli.dry_runs import said
from tests.operations.support import Writer, contents, flag, kvtier, reported

SMALL = {"host_size": "8MiB"}
BY_MODULE = {"kv_connector_module_path": "kvtier.kv_connector"}
FLAG = json.dumps(flag(SMALL))


def multi(*connectors, policy="recompute"):
    outer = {"kv_connector": "MultiConnector", "kv_load_failure_policy": policy}
    return flag({"connectors": connectors}, **outer)


@pytest.fixture
def disk(tmp_path):
    return SMALL | {"disk_path": str(tmp_path / "new" / "é kv"), "disk_size": "10MiB"}


@pytest.fixture(autouse=True)
def _no_cluster(monkeypatch):
    monkeypatch.delenv("RAY_ADDRESS", raising=False)


@pytest.mark.parametrize(
    "text",
    [
        json.dumps(SMALL),
        FLAG,
        f"'{FLAG}'",
        json.dumps(FLAG),
        f"# For the chat service.\n\n{FLAG}",
        f"// For the chat service.\n{FLAG}",
        f"```json\n{FLAG}\n```\n",
        f"Use this:\n\n```\n{FLAG}\n```\nIt's mine.",
        f"  --kv-transfer-config \\\n  '{FLAG}'  # it's mine\n",
        f"--kv_transfer_config='{FLAG}'",
        json.dumps(multi(flag({"host_size": 1}, kv_connector="Other"), flag(SMALL)), indent=2),
    ],
)
def test_forms_inline_in_a_file_and_piped(tmp_path, text):
    reports = [
        json.loads(kvtier("check", "--json", "--", text).stdout),
        json.loads(kvtier("check", "-", "--json", input=text).stdout),
    ]
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        (file := tmp_path / "my {settings}").write_text(text, encoding, newline="\r\n")
        reports.append(reported("check", file))
    assert [(r["ok"], r["settings"]["host_size"]) for r in reports] == [(True, 8 << 20)] * 5


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"host_size": 64}, "missing a unit"),
        (SMALL | {"pool": "chat"}, "needs a Ray cluster"),
        ({"host_size": "900TiB"}, "lower host_size"),
        ('{"host_size": "8GiB",}', "not JSON"),
        ("{“host_size”: “8GiB”}", "straight double quotes"),
        ('{"a":' + "[" * 100_000, "not JSON"),
        (flag(SMALL, kv_connector="KvTierConnector"), '"KVTierConnector"'),
        (flag(SMALL, kv_role=None), '"kv_role": "kv_both"'),
        (flag({}, **SMALL), "host_size must go inside"),
        (flag({}, extra_config=SMALL), "did you mean kv_connector_extra_config?"),
        (flag("8GiB"), "must be an object"),
        (multi(flag({}), "NixlConnector"), "a list of objects"),
        (multi(), "does not use kvtier"),
        (multi(flag({}), flag({})), "named 2 times"),
        (multi(flag({}), policy="fail"), '"recompute" to the outer'),
    ],
    ids=lambda value: str(value)[:30],
)
def test_what_would_stop_start_up(given, message):
    result = kvtier("check", given)
    assert result.exit_code == 1
    assert message in result.stdout


def test_splitting_a_hit_between_connectors_is_refused_by_name():
    given = multi(flag(SMALL))
    given["kv_connector_extra_config"]["load_policy"] = "range_aware"
    assert "load_policy=range_aware" in said(reported("check", given), "error", "settings")


def test_kvtier_before_nixl_on_a_decoder_is_a_warning():
    pair = flag(SMALL), {"kv_connector": "NixlConnector", "kv_role": "kv_consumer"}
    report = reported("check", multi(*pair))
    assert report["ok"] and "NixlConnector" in said(report, "warning", "settings")
    assert not said(reported("check", multi(*reversed(pair))), "warning", "settings")


def test_the_flags_keys_are_vllms():
    source = metadata.distribution("vllm").locate_file("vllm/config/kv_transfer.py").read_text()
    (config,) = (n for n in ast.parse(source).body if getattr(n, "name", "") == "KVTransferConfig")
    assert {n.target.id for n in config.body if isinstance(n, ast.AnnAssign)} == set(FLAG_KEYS)


def test_what_cannot_be_read_is_one_line(tmp_path):
    (latin := tmp_path / "latin").write_text('{"disk_path": "/é"}', "latin-1")
    (empty := tmp_path / "empty").touch()
    (long := tmp_path / "long").write_text("{}" + " " * (1 << 20) + "junk")
    files = [[tmp_path / "absent"], [tmp_path], [latin], [empty], [long]]
    for words in (*files, ["'{}"], ["{}", "--model", tmp_path], ["{}", "--sizes-only"]):
        result = kvtier("check", *words)
        assert (result.exit_code, result.stdout, result.stderr.count("\n")) == (2, "", 1)


def test_it_changes_nothing(tmp_path, disk):
    writer = Writer(tmp_path / "old").close()
    before = contents(tmp_path)
    disk["disk_path"] = [disk["disk_path"], str(writer.folder.parent)]
    report = reported("check", disk | {"events_endpoint": f"ipc://{tmp_path}/e"})
    assert report["ok"]
    assert "data of 1 fingerprint" in said(report, "ok", "disk")
    assert contents(tmp_path) == before


def test_a_port_in_use_is_an_error_and_an_absent_ray_a_warning(disk):
    with socket.socket() as taken:
        taken.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        report = reported("check", disk | {"ray_address": address})
        assert report["ok"] and "threads" in said(report, "warning", "ray")
        taken.listen()
        events = {"events_endpoint": f"tcp://{address}", "allow_unencrypted": ["events"]}
        report = reported("check", disk | {"ray_address": address} | events)
    assert not report["ok"] and "in use" in said(report, "error", "events")
    assert f"{address} did not answer as Ray" in said(report, "warning", "ray")


def refusing(number):
    def call(*_):
        raise OSError(number, os.strerror(number))

    return call


def test_a_call_that_the_filesystem_lacks_is_named(disk, monkeypatch):
    monkeypatch.setattr(filesystem, "fallocate", refusing(errno.EOPNOTSUPP))
    report = reported("check", disk)
    assert report["ok"] and "has no fallocate" in said(report, "warning", "disk")
    monkeypatch.setattr(filesystem.fcntl, "flock", refusing(errno.ENOLCK))
    assert "flock on a file fails" in said(reported("check", disk), "error", "disk")


def test_all_local_ranks_count(tmp_path, disk):
    sizes = {"host_size": free_memory()[0] // 3, "disk_size": shutil.disk_usage(tmp_path).free // 3}
    assert reported("check", disk | sizes)["ok"]
    report = reported("check", disk | sizes, "--data-parallel-size", 4)
    assert "lower host_size" in said(report, "error", "memory")
    assert "for 4 data-parallel ranks" in said(report, "error", "disk")


def test_memory_that_another_engine_has_yet_to_touch_is_not_free():
    size = free_memory()[0] * 2 // 3 >> 20 << 20
    assert reported("check", {"host_size": size})["ok"]
    arena = Arena.create(size >> 20, 1 << 20)
    assert "other engines have yet to take" in kvtier("check", {"host_size": size}).stdout
    del arena


@pytest.mark.parametrize(
    ("plugins", "others", "status"),
    [("other", {}, 1), ("", {}, 1), ("other,kvtier", {}, 0), ("other", BY_MODULE, 0)],
)
def test_a_list_of_plugins_must_have_kvtier(monkeypatch, plugins, others, status):
    monkeypatch.setenv("VLLM_PLUGINS", plugins)
    assert kvtier("check", flag(SMALL, **others)).exit_code == status


@pytest.mark.every_release
def test_it_makes_an_arena_as_the_engine_would(monkeypatch):
    def forbidden(name):
        raise OSError(errno.EPERM, "memfd_create: Operation not permitted")

    assert said(reported("check", SMALL), "ok", "memory")
    monkeypatch.setattr(arena, "memfd_create", forbidden)
    assert "memfd_create: Operation not" in said(reported("check", SMALL), "error", "memory")


def test_another_vllm_is_an_error(monkeypatch):
    monkeypatch.setattr(metadata, "version", lambda name: "0.3.5")
    assert "0.3.5 is installed" in said(reported("check", SMALL), "error", "vllm")


def test_without_vllm_settings_are_checked_and_a_command_is_not(no_vllm):
    result = kvtier("check", SMALL)
    assert result.exit_code == 0 and "not checked vllm" in result.stdout
    assert kvtier("check", {"host_size": 64}).exit_code == 1
    result = kvtier("check", f"vllm serve m --kv-transfer-config '{FLAG}'")
    assert (result.exit_code, result.stdout) == (2, "") and "only vLLM can" in result.stderr


def test_a_class_in_another_module_gets_no_verdict():
    given = flag(SMALL, kv_connector="Ours", kv_connector_module_path="our.module")
    result = kvtier("check", given, "--json")
    assert (result.exit_code, json.loads(result.stdout)["ok"]) == (2, None)


def test_sizing_for_another_machine_is_not_a_failed_check(tmp_path, no_vllm):
    (tmp_path / "file").touch()
    huge = {"host_size": "900TiB", "disk_path": str(tmp_path / "file"), "disk_size": "900TiB"}
    words = "check", huge, "--bytes-per-token", 512
    assert kvtier(*words).exit_code == 1
    assert kvtier(*words, "--sizes-only").exit_code == 0
    report = reported(*words, "--sizes-only")
    assert {finding["subject"] for finding in report["findings"]} == {"settings", "model"}
    assert 0.99 < report["tokens"]["cpu"] * 512 / (900 << 40) <= 1


def test_each_local_rank_needs_its_own_port():
    with socket.socket() as taken:
        taken.bind(("127.0.0.1", 0))
        taken.listen()
        given = SMALL | {"events_endpoint": f"tcp://127.0.0.1:{taken.getsockname()[1] - 1}"}
        given["allow_unencrypted"] = ["events"]
        report = reported("check", given, "--data-parallel-size", 2)
    assert "in use" in said(report, "error", "events")


def test_tokens_for_a_size_of_token(disk):
    model = "--bytes-per-token", 512
    report = reported("check", SMALL, *model)
    assert (report["tokens"], report["prompts"]) == ({"cpu": (8 << 20) // 512}, {"cpu": 2})
    assert 0.85 < reported("check", disk, *model)["tokens"]["disk"] * 512 / (10 << 20) < 1
    # The default block is a GPU's, of 64 tokens.
    for blocks, tokens in ((), 128), (("--block-size", "16"), 176):
        assert reported("check", {"host_size": "88KiB"}, *model, *blocks)["tokens"]["cpu"] == tokens
    small = reported("check", {"host_size": "9KiB"}, *model)
    assert not small["ok"] and "give it at least" in said(small, "error", "model")


def test_a_path_cannot_drive_the_terminal(tmp_path, disk):
    output = kvtier("check", disk | {"disk_path": f"{tmp_path}/\x1b[2J"}).stdout
    assert "\x1b" not in output and r"\x1b[2J" in output
