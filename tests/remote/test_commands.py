"""`kvtier store`, `purge`, `drain` and `check` on a bucket."""

import json

import pytest
from rich.progress import Progress

from tests import s3
from tests.operations.support import code_blocks, kvtier, reported
from tests.stores import kv, read_back, sequence

from .support import KEYLESS, SPAN_BYTES

TOKENS = sequence(1024)


def test_list_verify_and_remove(place):
    place.fill(TOKENS, model="first")
    place.fill(TOKENS[:256], model="second\x1b[2J", **KEYLESS)
    key = "--key-file", place.key
    listed = {each["model"]: each for each in reported("store", "list", place.url, *key)["remote"]}
    assert (listed["first"]["objects"], listed["first"]["bytes"]) == (4, 4 * SPAN_BYTES)
    shown = kvtier("store", "list", place.url).stdout
    assert "(unknown model)" in shown and "second" in shown and "\x1b" not in shown

    assert kvtier("store", "verify", place.url, *key).exit_code == 0
    locked = kvtier("store", "verify", place.url)
    assert locked.exit_code == 1 and "4 of 4 objects need their --key-file" in locked.stdout
    last = place.objects()[-1]
    place.raw.put(last, place.content(last)[:-1] + b"!")
    damaged = kvtier("store", "verify", place.url, *key)
    assert damaged.exit_code == 1 and "DAMAGED: 1 of 4 objects" in damaged.stdout

    name = listed["first"]["fingerprint"][:8]
    assert kvtier("store", "remove", name, place.url, input="n\n").exit_code == 1
    assert reported("store", "remove", name, place.url, "--yes")["bytes"] == 4 * SPAN_BYTES
    assert len(place.objects()) == 1


@pytest.mark.parametrize("command", ["list", "verify", "gc"])
def test_a_long_command_counts_its_objects_on_a_progress_bar(in_folder, monkeypatch, command):
    in_folder.fill(TOKENS, **KEYLESS)
    counts = []
    monkeypatch.setattr(Progress, "advance", lambda bar, task, count: counts.append(count))
    assert kvtier("store", command, in_folder.url).exit_code == 0
    assert counts.count(1) >= 4


def test_gc_takes_the_ends_of_chains_first(place):
    place.fill(tokens := sequence(2560))
    assert reported("store", "gc", place.url)["objects"] == 0
    assert reported("store", "gc", place.url, "--size", 7 * SPAN_BYTES)["objects"] == 4
    assert place.served(tokens) == 6 * 256


def test_purge_reaches_the_buckets_of_running_engines_and_those_given(place):
    for salt in ("first", "second", "stays"):
        place.fill(TOKENS, salt=salt)
    with place.open() as store:
        assert kvtier("purge", "--salt", "first", "--yes").exit_code == 0
        assert read_back(store, TOKENS, "first") == 0
    locked = kvtier("purge", "--salt", "second", place.url, "--yes")
    assert locked.exit_code == 1 and "each --key-file" in locked.stderr
    with place.open(remote_mode="read-only"):
        left = kvtier("purge", "--salt", "second", "--yes")
        assert left.exit_code == 1 and "give its path or URL" in left.stderr
        key = "--key-file", place.key
        assert kvtier("purge", "--salt", "second", place.url, "--yes", *key).exit_code == 0
    assert len(place.objects()) == 4 and place.served(TOKENS, "stays") == 1024


def test_drain_waits_for_uploads_and_says_when_they_fail(on_s3):
    with on_s3.open() as store:
        on_s3.gate.latency = 0.1
        store.insert(TOKENS, *kv(TOKENS))
        assert kvtier("drain").exit_code == 0 and len(on_s3.objects()) == 4
        on_s3.gate.fail_uploads((500, "InternalError"))
        store.insert(other := sequence(512, 1), *kv(other))
        failed = kvtier("drain")
        assert failed.exit_code == 1 and "remote tier" in failed.stderr
        on_s3.gate.fault = None
    assert on_s3.served(other) == 512


def test_the_commands_need_no_setting_for_a_keyless_bucket(place):
    place.fill(TOKENS, salt="tenant-42", **KEYLESS)
    assert reported("store", "verify", place.url)["ok"]
    assert len(place.objects()) == 4
    assert kvtier("purge", "--salt", "tenant-42", "--yes", place.url).exit_code == 0
    assert not place.objects()


def test_check_tries_the_bucket_and_leaves_nothing(place, tmp_path):
    model = "--bytes-per-token", 512
    settings = place.settings(host_size="64MiB")
    assert "can be read and written" in kvtier("check", settings).stdout
    assert reported("check", settings, *model)["tokens"]["remote"] > 50_000
    small = kvtier("check", settings | {"remote_size": "100KiB"}, *model)
    assert small.exit_code == 1 and "cannot hold two" in small.stdout
    assert not place.sizes()


def test_check_tells_a_refusal_from_an_outage(on_s3):
    settings = on_s3.settings(host_size="64MiB")
    for fault, status, level in (((403, "AccessDenied"), 1, "error"), ("gone", 0, "warning")):
        on_s3.gate.fault = fault
        result = kvtier("check", settings, "--json")
        (finding,) = (f for f in json.loads(result.stdout)["findings"] if f["subject"] == "remote")
        assert (result.exit_code, finding["level"]) == (status, level)
        assert s3.SECRET not in result.output


@pytest.mark.parametrize("command", [("list",), ("verify",), ("gc",), ("remove", "abc")])
def test_a_bucket_that_cannot_be_read_is_one_line(on_s3, tmp_path, command):
    on_s3.gate.fault = 403, "AccessDenied"
    for url, words in ((on_s3.url, "403 (AccessDenied)"), (tmp_path.as_uri(), "remote_url")):
        result = kvtier("store", *command, url)
        assert result.exit_code == 2 and words in result.stderr and result.stderr.count("\n") == 1


def test_the_manuals_commands_run(in_folder, monkeypatch):
    monkeypatch.chdir(in_folder.key.parent)
    in_folder.fill(TOKENS, salt="tenant-42")
    *_, block = code_blocks("remote.md", "sh")
    for line in block.splitlines():
        line = line.replace("s3://my-bucket/kv", in_folder.url).replace("kv.key", "key")
        assert kvtier(*line.split()[1:], input="y\n").exit_code == 0, line
    assert not in_folder.objects()
