"""What the example tier does beyond the promises of every tier."""

import re
import stat
from types import SimpleNamespace

import pytest

from examples.folder_tier import catalog, place
from examples.folder_tier.spec import FolderSpec
from examples.folder_tier.tier import FolderTier
from kvtier.tiering._config.settings import SetupError
from kvtier.tiering._registry import parse_settings
from kvtier.tiering._runtime.receipts import problems_in
from tests.operations.support import kvtier, reported

from .medium import files_in, size_of
from .trial import BLOCKS, HIT, NOTICE_SECONDS, Trial, prompt, purge

SALT = "a tenant's salt"


@pytest.fixture
def trial(tmp_path):
    with Trial(FolderSpec, tmp_path) as trial:
        yield trial


@pytest.mark.parametrize(
    ("settings", "fix"),
    [
        ({"folder_url": "/mnt/kv"}, "write folder:///full/path"),
        ({"folder_url": "folder://kv"}, "write folder:///full/path"),
        ({"folder_size": "2GiB"}, "folder_size needs folder_url"),
        ({"folder_url": "folder:///mnt/kv", "host_size": 0}, "host_size=0"),
    ],
)
def test_bad_settings_are_refused_with_the_fix(trial, settings, fix):
    with pytest.raises(SetupError, match=re.escape(fix)):
        parse_settings(settings)


def test_a_folder_that_is_too_small_or_cannot_be_made_stops_start_up(trial):
    with pytest.raises(SetupError, match=r"folder_size=.* give it at least"):
        trial.engine(size="5KiB")
    missing = {"folder_url": f"{trial.address}/no/such"}
    with pytest.raises(SetupError, match="folder_url cannot be used"):
        trial.engine(**missing)
    assert kvtier("check", missing | {"host_size": "1MiB"}).exit_code == 1
    assert kvtier("purge", "--salt", SALT, missing["folder_url"], "--yes").exit_code == 2


def test_workers_on_several_machines_are_refused(trial):
    workers = [SimpleNamespace(info=SimpleNamespace(machine=name)) for name in ("here", "there")]
    tier = FolderTier(trial.address, 1 << 20)
    with pytest.raises(SetupError, match="all workers on one machine"):
        next(tier.prepare(None, SimpleNamespace(all=workers)))


def test_every_folder_and_file_is_private(trial):
    trial.medium.rmdir()
    trial.filled(prompt(0))
    paths = [trial.medium, *trial.medium.rglob("*")]
    modes = {(path.is_dir(), stat.S_IMODE(path.stat().st_mode)) for path in paths}
    assert modes == {(True, 0o700), (False, 0o600)}


def test_a_running_engine_notices_what_another_writes(trial):
    reader = trial.engine()
    trial.filled(prompt(0))
    reader.world.pass_time(NOTICE_SECONDS)
    assert trial.hit(reader, prompt(0)) == HIT


def test_a_block_needs_the_file_of_every_rank(trial):
    trial.filled(prompt(0), shape="tensor parallel")
    for path in trial.medium.glob("*/*.1"):
        path.unlink()
    reader = trial.engine("tensor parallel")
    assert trial.hit(reader, prompt(0)) == 0
    assert not reader.totals["misses:load_failed"]


def test_damaged_files_are_written_again(trial):
    trial.filled(prompt(0))
    first, second, *_ = files_in(trial.medium)
    first.write_bytes(second.read_bytes())
    rig = trial.engine()
    assert trial.hit(rig, prompt(0)) < HIT
    assert rig.totals["faults:checksum"] == 1
    trial.leave(trial.fill(rig))
    assert trial.hit(trial.engine(), prompt(0)) == HIT


def test_a_reset_deletes_the_files_of_its_own_model(trial):
    trial.filled(prompt(0), checkpoint=1)
    others = files_in(trial.medium)
    assert trial.fill(trial.engine(), prompt(1)).reset(connector=True)
    assert files_in(trial.medium) == others


def test_a_purge_takes_a_killed_writers_draft_and_no_stranger(trial):
    trial.filled(prompt(0, salt=SALT))
    whole = files_in(trial.medium)[0]
    whole.with_name(f"{whole.name}.x1y2z3").write_bytes(whole.read_bytes()[:100])
    stranger = whole.with_name("notes.txt")
    stranger.touch()
    assert reported("store", "verify", trial.address)["ok"]
    assert kvtier("purge", "--salt", SALT, trial.address, "--yes").exit_code == 0
    assert files_in(trial.medium) == [stranger]


def test_a_purge_that_fails_says_so_and_the_tenant_is_not_served(trial, monkeypatch):
    def refuse(files):
        raise PermissionError("it is read-only")

    trial.filled(prompt(0, salt=SALT), prompt(1))
    rig = trial.engine()
    with monkeypatch.context() as patch:
        patch.setattr(catalog, "remove_files", refuse)
        patch.setattr(place, "remove_files", refuse)
        receipts = purge(rig, SALT)
    assert "the folder was not erased: it is read-only" in problems_in(receipts)
    rig.world.pass_time(NOTICE_SECONDS)
    assert [trial.hit(rig, each) for each in (prompt(0, salt=SALT), prompt(1))] == [0, HIT]


def test_gc_removes_the_oldest_prompt_first(trial):
    trial.filled(prompt(0))
    one_prompt = size_of(trial.medium)
    trial.filled(prompt(1))
    assert reported("store", "gc", trial.address) == {"expired": 0}
    report = reported("store", "gc", trial.address, "--size", f"{one_prompt}B")
    assert report == {"objects": BLOCKS, "freed": one_prompt, "bytes": one_prompt, "expired": 0}
    reader = trial.engine()
    assert [trial.hit(reader, prompt(number)) for number in (0, 1)] == [0, HIT]
