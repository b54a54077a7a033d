"""`kvtier record` and `kvtier tenants`, apart from a real engine's traffic."""

import json
import signal

import pytest

from kvtier.cli._record import command
from kvtier.tiering._usage import recordings
from kvtier.tiering._usage.recordings import LEASE_SECONDS, Record, Recordings
from tests.operations.support import kvtier
from tests.stores import open_store

RECORD = Record(5.0, 0.25, 40, 9, "stop", 2**64 - 1, 77, b"block 1 block 2 block 3 ")


@pytest.fixture
def busy(monkeypatch):
    """A running cache, in which one request finishes before each fetch."""
    fetch = Recordings.fetch

    def finish_and_fetch(self, name, now, is_last):
        self.add(RECORD, now)
        return fetch(self, name, now, is_last)

    monkeypatch.setattr(Recordings, "fetch", finish_and_fetch)
    with open_store():
        yield


def recorded(path):
    assert kvtier("record", "--seconds", 0.1, path).exit_code == 0
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_each_recording_has_a_key_of_its_own(busy, tmp_path):
    first, again, *_ = recorded(tmp_path / "a")
    other, *_ = recorded(tmp_path / "b")
    assert first == again and (len(first["hash_ids"]), len(first["output_hash_ids"])) == (2, 1)
    assert first["tenant"] != other["tenant"] and first["hash_ids"][0] != other["hash_ids"][0]


def test_a_file_is_never_overwritten(busy, tmp_path):
    (path := tmp_path / "trace").write_text("precious")
    result = kvtier("record", "--seconds", 1, path)
    assert (result.exit_code, path.read_text()) == (2, "precious") and "exists" in result.stderr


def test_requests_that_found_no_room_are_a_failure(busy, tmp_path, monkeypatch):
    monkeypatch.setattr(recordings, "_MOST_BYTES", 1)
    result = kvtier("record", "--seconds", 0.1, path := tmp_path / "trace")
    assert result.exit_code == 1 and "had no room for 1 request" in result.stderr
    assert not path.exists()


@pytest.mark.parametrize("words", [("tenants",), ("record", "--seconds", 1, "unwritten")])
def test_no_engine_is_a_failure(words):
    result = kvtier(*words)
    assert result.exit_code == 1 and "no engine is running" in result.stderr


def test_ctrl_c_only_asks_for_the_end():
    with command._stop_signal() as stop:
        signal.raise_signal(signal.SIGINT)
        assert stop.is_set()
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_a_recording_that_is_not_fetched_lapses_and_a_purge_empties_it():
    held = Recordings(16)
    held.fetch("a", 0, is_last=False)
    held.add(RECORD, 1)
    held.forget([RECORD.tenant])
    assert held.fetch("a", 2, is_last=False) == (16, [], 0, False)
    held.add(RECORD, 3 + LEASE_SECONDS)
    assert not held and held.fetch("a", 99, is_last=True).is_first
