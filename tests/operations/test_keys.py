"""Making and reading key files, and the settings that need them."""

import os
import re
import stat
import traceback

import pytest

from kvtier.events import Fault, Subscriber
from kvtier.events._key_file import read_key
from kvtier.tiering._config.settings import SetupError
from kvtier.tiering._registry import parse_settings
from tests.cli.dry_runs import said
from tests.engines import free_port
from tests.events.support import read_until
from tests.stores import open_store

from .support import ROOT, kvtier, reported
from .test_settings import refusal

DIGITS = "5e" * 32
TCP = {"events_endpoint": "tcp://127.0.0.1:5557"}
BUCKET = {"remote_url": "file:///mnt/share", "remote_size": "1GiB"}


def test_the_command_makes_private_keys_that_differ_and_shows_none(tmp_path):
    paths = tmp_path / "a", tmp_path / "b"
    umask = os.umask(0)
    try:
        results = [kvtier("key", path) for path in paths]
    finally:
        os.umask(umask)
    for path, result in zip(paths, results, strict=True):
        assert (result.exit_code, stat.S_IMODE(path.stat().st_mode)) == (0, 0o600)
        assert read_key(path, "key_file").hex()[:8] not in result.output
    assert paths[0].read_text() != paths[1].read_text()


def test_the_command_overwrites_nothing(tmp_path):
    (tmp_path / "key").write_text(DIGITS)
    (tmp_path / "link").symlink_to(tmp_path / "target")
    for name, cause in ("key", "exists"), ("link", "exists"), ("absent/key", "No such file"):
        result = kvtier("key", tmp_path / name)
        assert (result.exit_code, result.stderr.count("\n")) == (2, 1)
        assert cause in result.stderr
    assert (tmp_path / "key").read_text() == DIGITS
    assert not (tmp_path / "target").exists()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("text", [DIGITS, f"{DIGITS}\n", f"{DIGITS.upper()}\r\n", f" {DIGITS}\n\n"])
def test_a_key_file_reads_the_same_however_it_was_saved(tmp_path, text, encoding):
    (tmp_path / "key").write_bytes(text.encode(encoding))
    assert read_key(tmp_path / "key", "key_file") == b"\x5e" * 32


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"\r\n", "it is empty"),
        (b"5e" * 31 + b"5", "it has 63"),
        (b"5e" * 64, "it has 128"),
        (b"KEY=" + b"5e" * 32, "it has other characters"),
        (b"5e" * 32 + b"\xff", "it has other characters"),
        (b"5e" * 32 + b" " * 2000 + b"!", "it has over 1024 bytes"),
    ],
)
def test_a_bad_key_file_is_named_with_the_cause_and_not_shown(tmp_path, content, cause):
    (tmp_path / "key").write_bytes(content)
    with pytest.raises(ValueError, match=f"key_file=.*{cause}.*`kvtier key FILE`") as caught:
        Subscriber(f"ipc://{tmp_path}/kv", key_file=tmp_path / "key")
    assert "5e5e" not in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize(
    ("path", "cause"),
    [
        ("/no/such/key", "No such file"),
        ("", "No such file"),
        ("/", "Is a directory"),
        ("/dev/zero", "it has over 1024 bytes"),
        (DIGITS, "and not the key"),
    ],
)
def test_a_path_that_is_no_key_file_is_named_with_the_cause(path, cause):
    with pytest.raises(ValueError, match=cause) as caught:
        Subscriber("ipc://@kvtier-absent", key_file=path)
    assert "5e5e" not in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize(
    ("settings", "key", "word", "other_word"),
    [
        (TCP, "events_key_file", "events", "remote"),
        (BUCKET, "remote_key_file", "remote", "events"),
        (BUCKET | {"remote_mode": "read-only"}, "remote_key_file", "remote", "events"),
    ],
)
def test_each_needs_its_key_or_its_own_word(settings, key, word, other_word):
    for allowed in None, [], [other_word]:
        message = refusal(settings | {"allow_unencrypted": allowed})
        assert f"needs {key}" in message
        assert "`kvtier key FILE`" in message
        assert f'"allow_unencrypted": ["{word}"]' in message
    assert parse_settings(settings | {key: "/etc/kv.key"}).as_json()[key] == "/etc/kv.key"
    for allowed in word, [word], [f" {word.upper()}", other_word]:
        assert (
            word
            in parse_settings(settings | {"allow_unencrypted": allowed}).common.allow_unencrypted
        )


def test_both_missing_keys_come_in_one_message():
    message = refusal(TCP | BUCKET)
    assert "needs events_key_file" in message and "needs remote_key_file" in message


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        *(
            ({"allow_unencrypted": bad}, 'write a list with any of "events" and "remote"')
            for bad in ("bucket", ["events", "all"], True, "", {"events": False})
        ),
        ({"events_key_file": "/etc/kv.key"}, "events_key_file needs events_endpoint"),
        (TCP | {"events_key_file": DIGITS}, "events_key_file=(not shown): give the path"),
    ],
)
def test_a_mistake_is_named_with_its_fix(settings, said):
    assert said in refusal(settings)


@pytest.mark.parametrize("allowed", [[], ["events"]])
def test_a_store_with_a_key_encrypts_whatever_is_allowed(tmp_path, allowed):
    kvtier("key", key := tmp_path / "key")
    endpoint = f"tcp://127.0.0.1:{free_port()}"
    with open_store(events_endpoint=endpoint, events_key_file=key, allow_unencrypted=allowed):
        with Subscriber(endpoint, key_file=key) as subscriber:
            read_until(subscriber)
        with Subscriber(endpoint) as subscriber:
            assert read_until(subscriber, Fault)[-1].event.reason == "missing_key"


def test_a_store_does_not_start_without_a_usable_key(tmp_path):
    endpoint = f"tcp://127.0.0.1:{free_port()}"
    with pytest.raises(SetupError, match="needs events_key_file"):
        open_store(events_endpoint=endpoint)
    with pytest.raises(SetupError, match=r"events_key_file=.*No such file"):
        open_store(events_endpoint=endpoint, events_key_file=tmp_path / "absent")
    with pytest.raises(SetupError, match="needs remote_key_file"):
        open_store(**BUCKET | {"remote_url": tmp_path.as_uri()})
    assert not list(tmp_path.iterdir())


def test_check_tries_the_key_and_warns_only_of_an_open_stream(tmp_path):
    def check(**more):
        endpoint = f"tcp://127.0.0.1:{free_port()}"
        return reported("check", {"host_size": "8MiB", "events_endpoint": endpoint} | more)

    key = str(tmp_path / "key")
    assert "`kvtier key FILE`" in said(check(), "error", "settings")
    assert "No such file" in said(check(events_key_file=key), "error", "events")
    kvtier("key", key)
    encrypted = check(events_key_file=key)
    assert "encrypted" in said(encrypted, "ok", "events")
    for report in encrypted, check(events_endpoint=f"ipc://@kvtier-test-{os.getpid()}"):
        assert report["ok"] and not said(report, "warning", "events")
    allowed = check(allow_unencrypted=["events"])
    assert allowed["ok"] and "can read users' prompts" in said(allowed, "warning", "events")


def test_no_example_binds_all_addresses():
    texts = [path.read_text() for path in (ROOT / "examples").glob("*.py")]
    for page in ROOT / "README.md", *ROOT.glob("docs/*.md"):
        texts += re.findall(r"```.*?```", page.read_text(), re.DOTALL)
    assert not re.findall(r"tcp://(?:\*|0\.0\.0\.0|\[::\]).*", "\n".join(texts))
