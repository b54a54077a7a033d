"""Settings as people type them, and the machine checks that follow."""

import os
from pathlib import Path

import hypothesis
import pytest
from hypothesis import HealthCheck, given
from hypothesis import strategies as st

from kvtier.tiering._config import memory
from kvtier.tiering._config.settings import SetupError
from kvtier.tiering._config.sizes import format_size, parse_size
from kvtier.tiering._contract.settings import setting_names
from kvtier.tiering._disk.budget import require_disk
from kvtier.tiering._disk.spec import DiskSpec
from kvtier.tiering._registry import TIERS, parse_settings

DISK = {"disk_path": "/mnt/kv", "disk_size": "1GiB"}
untimed = hypothesis.settings(deadline=None, suppress_health_check=[HealthCheck.too_slow])


def refusal(settings):
    with pytest.raises(SetupError) as caught:
        parse_settings(settings)
    assert caught.value.__context__ is None
    assert str(caught.value).isprintable()
    return str(caught.value)


@pytest.mark.parametrize(
    ("typed", "size"),
    [
        *((text, 64 << 30) for text in ("64GiB", "64gib", " 64 Gi ", "64\u00a0GiB", "68719476736")),
        *((text, 64 * 10**9) for text in ("64 GB", "64gb", "64G", "64g", 64e9, 64 * 10**9)),
        ("512Mi", 512 << 20),
        ("0.5TiB", 1 << 39),
        (".5 TiB", 1 << 39),
        ("1.1GB", 1_100_000_000),
        ("100000 bytes", 100_000),
        (0, 0),
        ("0", 0),
    ],
)
def test_sizes(typed, size):
    assert parse_settings({"host_size": typed}).common.host_size == size


@untimed
@given(st.integers(1, 1 << 59))
def test_a_printed_size_can_be_typed_back(size):
    assert parse_size(format_size(size)) == pytest.approx(size, rel=0.01)


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"host_size": 64}, "host_size=64: that is missing a unit; write 64GiB"),
        ({"host_size": "64"}, "host_size='64': 64 is missing a unit"),
        ({"host_size": 0.5}, "write 0.5GiB"),
        ({"host_size": "1,5GB"}, "host_size='1,5GB': that is ambiguous"),
        *(({"host_size": bad}, "such as 64GiB") for bad in ("-1G", "50%", "", True, [], "nan")),
        ({"host_size": "9999999PiB"}, "more than any machine"),
        *(
            ({key: "1G"}, "did you mean host_size?")
            for key in ("hots_size", "hostSize", "cpu_size")
        ),
        ({"DISK-PATH": "/mnt"}, "did you mean disk_path?"),
        ({"colour": None}, "unknown setting 'colour': the settings are host_size, "),
        ({"disk_size": "100GiB"}, "disk_size=100GiB needs disk_path"),
        ({"disk_mode": "read-only"}, "disk_mode=read-only needs disk_path"),
        ({"disk_path": "/mnt/kv"}, "disk_path needs disk_size"),
        (DISK | {"host_size": 0}, "such as 1GiB"),
        (DISK | {"disk_write_limit": 0}, "read-only"),
        (DISK | {"disk_mode": "ro"}, "disk_mode='ro': choose one of read-write, read-only"),
        (DISK | {"disk_path": "$HOME/kv"}, "variables are not expanded"),
        (DISK | {"disk_path": "/mnt/${POD}"}, "variables are not expanded"),
        (DISK | {"disk_path": "~no-such-user/kv"}, "no such user"),
        (DISK | {"disk_path": "s3://bucket/kv"}, "not a URL"),
        (DISK | {"disk_path": "/mnt/a,/mnt/b"}, "as a list"),
        (DISK | {"disk_path": ["/mnt/a", "/mnt/b/../a/"]}, "listed twice"),
        *((DISK | {"disk_path": bad}, "a folder's path") for bad in ("", 7, [None], "a\0")),
        *(({"events_endpoint": bad}, "tcp://HOST:PORT") for bad in ("h:5557", "tcp://*:99999")),
        ({"policy": "fifo"}, "choose one of adaptive, lru"),
        ("64GiB", "must be an object"),
    ],
)
def test_a_mistake_is_named_with_its_fix(settings, said):
    assert said in refusal(settings)


def test_all_mistakes_come_in_one_message():
    message = refusal({"host_size": 64, "polcy": "lru"})
    assert "missing a unit" in message and "did you mean policy?" in message


def test_other_spellings_of_the_same_thing():
    typed = {"disk_mode": "WRITE_ONLY", "flush": "Thread", "policy": " LRU", "host_size": None}
    settings = parse_settings(DISK | typed | {"disk_write_limit": "2TB/day"})
    common, disk = settings.common, settings.of(DiskSpec)
    assert (disk.disk_mode, disk.flush, common.policy) == ("write-only", "thread", "lru")
    assert (common.host_size, disk.disk_write_limit) == (4 << 30, 2 * 10**12)


def test_paths(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    typed = ["~/mes données", "near/", " /mnt/kv ", Path("/mnt/a,b")]
    assert parse_settings(DISK | {"disk_path": typed}).of(DiskSpec).disk_path == (
        tmp_path / "mes données",
        tmp_path / "near",
        Path("/mnt/kv"),
        Path("/mnt/a,b"),
    )


_leaves = (
    st.none() | st.booleans() | st.integers() | st.floats() | st.text("01.,Gi ~/$:\n\0é\ud7ff")
)


@untimed
@given(st.dictionaries(st.sampled_from(setting_names(TIERS)), _leaves | st.lists(_leaves)))
def test_any_json_gives_settings_or_one_line(settings):
    try:
        assert parse_settings(settings).common.host_size >= 0
    except SetupError as error:
        assert str(error).startswith("kvtier: ") and str(error).isprintable()


@pytest.mark.parametrize(
    ("limit", "use", "prefix"),
    [
        ("memory.max", "memory.current", ""),
        ("memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes", "total_"),
    ],
)
def test_a_cgroups_limit_counts_and_its_page_cache_does_not(
    tmp_path, monkeypatch, limit, use, prefix
):
    monkeypatch.setattr(memory, "_CGROUPS", tmp_path)
    # Other tests' engines may be up.
    monkeypatch.setattr(memory, "_untouched_arenas", lambda: memory._Untouched(0, 0))
    (group := (tmp_path / limit).parent).mkdir(exist_ok=True)
    (tmp_path / limit).write_text(f"{10 << 20}\n")
    (tmp_path / use).write_text(f"{9 << 20}\n")
    (group / "memory.stat").write_text(f"{prefix}active_file 0\n{prefix}inactive_file {2 << 20}\n")
    memory.require_memory(3 << 20)
    with pytest.raises(SetupError, match="needs 4MiB, but only 3MiB is free under the cgroup"):
        memory.require_memory(4 << 20)
    (tmp_path / limit).write_text("max\n")
    assert memory.free_memory()[1] == "on this machine"


@pytest.mark.parametrize(
    ("name", "size", "said"),
    [("file/kv", 1, "is a file"), ("kv", 1 << 59, "lower disk_size"), ("kv", None, "can read")],
)
def test_a_disk_that_will_not_do(tmp_path, name, size, said):
    (tmp_path / "file").touch()
    with pytest.raises(SetupError, match=said):
        require_disk(tmp_path / name, size)
    assert os.listdir(tmp_path) == ["file"]
