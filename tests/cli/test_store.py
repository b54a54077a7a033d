import os
import threading
from contextlib import ExitStack

import pytest

from kvtier.tiering._disk import admin
from kvtier.tiering._disk.folders import MARKER, folders
from tests.operations.support import SLOT_BYTES, SLOTS, Writer, contents, kvtier, reported


def flip(path, offset):
    data = bytearray(path.read_bytes())
    data[offset] ^= 1
    path.write_bytes(data)


def test_list_says_why_a_restart_was_cold(tmp_path):
    old = Writer(tmp_path, blocks=7).close()
    os.utime(old.folder / "index", (1e9, 1e9))
    new = Writer(tmp_path, dtype="float16")
    first, second = reported("store", "list", tmp_path)["stores"]
    assert (first["fingerprint"], first["blocks"], first["in_use"]) == (new.fingerprint, 10, True)
    assert (second["fingerprint"], second["blocks"], second["in_use"]) == (
        old.fingerprint,
        7,
        False,
    )
    assert second["differences"] == [["dtype", "bfloat16", "float16"]]
    assert "dtype: 'bfloat16' here, 'float16' there" in kvtier("store", "list", tmp_path).stdout
    new.close()


def test_blocks_add_up_over_drives_and_shards_but_not_ranks(tmp_path):
    drives = tmp_path / "a", tmp_path / "b"
    for shard, rank, blocks in ((0, 0, 10), (0, 1, 9), (1, 0, 4), (1, 1, 4)):
        Writer(*drives, shard=shard, rank=rank, blocks=blocks).close()
    (store,) = reported("store", "list", *drives, drives[0])["stores"]
    assert (store["blocks"], store["shards"], store["ranks"]) == (13, 2, 2)
    assert reported("store", "verify", *drives)["ok"]


def test_a_models_name_stays_text(tmp_path):
    Writer(tmp_path, model="[red]é\x1b[2J\n").close()
    assert r"[red]é\x1b[2J\n" in kvtier("store", "list", tmp_path).stdout


@pytest.mark.parametrize(
    ("file", "offset", "records", "links"),
    [("data", 3 * SLOT_BYTES + 5, 1, 0), ("index", 70, 1, 0), ("chain", 100, 0, 1)],
)
def test_verify_finds_one_flipped_bit_and_changes_nothing(tmp_path, file, offset, records, links):
    flip(Writer(tmp_path).close().folder / file, offset)
    before = contents(tmp_path)
    (result,) = reported("store", "verify", tmp_path)["folders"]
    assert [result[k] for k in ("records", "damaged_records", "damaged_links")] == [
        10,
        records,
        links,
    ]
    assert kvtier("store", "verify", tmp_path).exit_code == 1
    assert contents(tmp_path) == before


@pytest.mark.parametrize("marker", ["{", '{"facts": {}, "slot_bytes": -4096, "width": 16}'])
def test_data_with_a_damaged_marker_can_still_be_listed_and_removed(tmp_path, marker):
    writer = Writer(tmp_path).close()
    (writer.folder / MARKER).write_text(marker)
    assert "(unknown model)" in kvtier("store", "list", tmp_path).stdout
    assert "marker is damaged" in kvtier("store", "verify", tmp_path).stdout
    kvtier("store", "remove", writer.fingerprint, tmp_path, "-y")
    assert not os.listdir(tmp_path)


def test_a_record_rewritten_under_verify_is_not_damage(tmp_path, monkeypatch):
    writer, failing, seen = Writer(tmp_path), admin.Verifier._failing, []

    def overtaken(self, keys):
        writer.write(10)
        seen.extend(slots := failing(self, keys))
        return slots

    monkeypatch.setattr(admin.Verifier, "_failing", overtaken)
    assert reported("store", "verify", tmp_path)["ok"]
    assert len(seen) > 10
    writer.close()


def test_verify_beside_a_busy_writer(tmp_path):
    writer, stop = Writer(tmp_path), threading.Event()

    def churn():
        while not stop.is_set():
            writer.write(SLOTS)

    (thread := threading.Thread(target=churn)).start()
    try:
        assert all(reported("store", "verify", tmp_path)["ok"] for _ in range(10))
    finally:
        stop.set()
        thread.join()
        writer.close()


def test_remove_asks_and_deletes_only_that_fingerprints_files(tmp_path):
    doomed, kept = Writer(tmp_path).close(), Writer(tmp_path, dtype="float16").close()
    (doomed.folder / "notes.txt").write_text("mine")
    (lookalike := tmp_path / doomed.folder.name.replace("shard0", "shard1")).mkdir()
    (lookalike / "data").write_text("mine")
    before, command = contents(tmp_path), ("store", "remove", doomed.fingerprint[:6], tmp_path)
    for answer in ("n\n", "\n", ""):
        assert kvtier(*command, input=answer).exit_code == 1
    assert contents(tmp_path) == before
    assert kvtier(*command, input="y\n").exit_code == 0
    assert (os.listdir(doomed.folder), os.listdir(lookalike)) == (["notes.txt"], ["data"])
    (store,) = reported("store", "list", tmp_path)["stores"]
    assert (store["fingerprint"], store["blocks"]) == (kept.fingerprint, 10)


@pytest.mark.parametrize("lock", ["lock_for_writing", "lock_for_reading"])
def test_an_engine_that_starts_during_the_question_keeps_everything(tmp_path, monkeypatch, lock):
    Writer(tmp_path).close()
    fingerprint, before = Writer(tmp_path, shard=1).close().fingerprint, contents(tmp_path)
    with ExitStack() as locks:
        start = getattr(folders(tmp_path)[1], lock)
        monkeypatch.setattr("typer.confirm", lambda *_, **__: start(locks))
        result = kvtier("store", "remove", fingerprint, tmp_path)
    assert result.exit_code == 2 and "stop it first" in result.stderr
    assert contents(tmp_path) == before


def test_mistakes(tmp_path):
    writer = Writer(tmp_path).close()
    for words, message in (
        (("list", tmp_path / "absent"), "is not a folder"),
        (("verify", writer.folder), f"give the disk_path, {tmp_path}"),
        (("verify", tmp_path, "--fingerprint", "xyz"), writer.fingerprint),
        (("remove", "", tmp_path, "-y"), writer.fingerprint),
    ):
        result = kvtier("store", *words)
        assert result.exit_code == 2 and message in result.stderr
