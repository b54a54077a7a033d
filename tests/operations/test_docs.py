"""The pages on settings and operations say what the code does."""

import json
import re
import shlex

from kvtier.tiering._config.sizes import parse_size
from kvtier.tiering._contract.settings import setting_names
from kvtier.tiering._disk.spec import DiskSpec
from kvtier.tiering._ledger.retention import Retention, parse_retention
from kvtier.tiering._registry import TIERS, metric_series, parse_settings
from tests.stores import kv, open_store, sequence

from .support import Metrics, Writer, code_blocks, kvtier, serving, settings_in, table


def test_every_setting_with_its_default():
    rows = table("settings.md", "Engine settings")
    assert set(rows) == set(setting_names(TIERS))
    defaults = {key: None if row[0] == "none" else row[0].strip("`") for key, row in rows.items()}
    assert parse_settings(defaults) == parse_settings({})
    assert all(parse_settings({}).as_json()[key] in (None, []) for key in rows if not defaults[key])


def test_the_sizes():
    for typed, (size,) in table("settings.md", "Sizes").items():
        assert f"{parse_size(typed):,}" == size


def test_the_flag():
    (command,) = code_blocks("settings.md", "sh")
    assert parse_settings(settings_in(command)).of(DiskSpec).disk_size == 1 << 40


def test_the_flag_of_the_first_run():
    command, _ = code_blocks("first-run.md", "sh")
    assert parse_settings(settings_in(command)).of(DiskSpec).writes_disk


def test_every_key_of_a_request():
    assert set(table("settings.md", "Per request")) == set(Retention.model_fields)
    (body,) = code_blocks("settings.md", "json")
    retention, complaints = parse_retention(json.loads(body)["kv_transfer_params"]["kvtier"])
    assert retention.ranges and not complaints


def test_every_metric_with_its_type_and_label():
    rows = table("operations.md", "Metrics")
    assert {name: (kind, label.strip("`")) for name, (kind, label, _) in rows.items()} == {
        name + "_total" * (series.kind == "counter"): (series.kind, series.label)
        for name, series in metric_series().items()
    }


def test_every_reason_and_kind():
    rows = table("operations.md", "Reasons and kinds")
    listed = {(word, row[0]) for words, row in rows.items() for word in re.findall(r"\w+", words)}
    known = {"misses": "misses", "drops": "dropped_blocks", "faults": "faults"}
    assert listed == {
        (word, name) for name, of in known.items() for word in metric_series()[of].values
    }


def test_the_commands_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    writer = Writer(tmp_path / "kv").close()
    pages = "deployments.md", "tenants.md", "operations.md"
    script = "".join(block for page in pages for block in code_blocks(page, "sh"))
    script = script.replace("FINGERPRINT", writer.fingerprint)
    # A drain needs a running engine, and a purge needs a tenant.
    with serving(Metrics()) as url, open_store(tmp_path / "running") as store:
        store.insert(tokens := sequence(32), *kv(tokens), salt="tenant-42")
        for line in re.sub(r"http://\S+", url, script).splitlines():
            program, *words = shlex.split(line)
            assert (program, kvtier(*words, input="y\n").exit_code) == ("kvtier", 0), line
    assert not writer.folder.exists()
