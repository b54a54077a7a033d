"""The deployment examples name only metrics, labels and settings that exist."""

import json
import re
import shlex

import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from kvtier.kv_connector._version import SUPPORTED
from kvtier.tiering._config.sizes import parse_size
from kvtier.tiering._disk.spec import DiskSpec
from kvtier.tiering._registry import metric_series, parse_settings
from kvtier.tiering._scheduler.metrics import PREFIX
from tests.stores import open_store

from .support import ROOT, Metrics, kvtier, settings_in

DEPLOY = ROOT / "examples" / "deploy"
PANELS = json.loads((DEPLOY / "dashboard.json").read_text())["panels"]
RULES = yaml.safe_load((DEPLOY / "alerts.yaml").read_text())["groups"][0]["rules"]
# Each query, and the text in which its labels are shown.
QUERIES = {p["title"]: (t["expr"], t["legendFormat"]) for p in PANELS for t in p["targets"]}
QUERIES |= {rule["alert"]: (rule["expr"], str(rule["annotations"])) for rule in RULES}
SAMPLES = [s for f in text_string_to_metric_families(Metrics()()[1].decode()) for s in f.samples]


def values(tree, key):
    if isinstance(tree, dict) and key in tree:
        yield tree[key]
    elif isinstance(tree, dict | list):
        for branch in tree.values() if isinstance(tree, dict) else tree:
            yield from values(branch, key)


@pytest.mark.parametrize("title", QUERIES)
def test_a_query_names_what_exists(title):
    query, shown = QUERIES[title]
    labels = {"instance"}  # Prometheus adds it.
    selectors = re.findall(r"(vllm:\w+)(?:\{(.*?)\})?", query)
    assert selectors
    for name, matchers in selectors:
        samples = [sample for sample in SAMPLES if sample.name == name]
        assert samples, name
        labels |= set(samples[0].labels)
        for label, wanted in re.findall(r'(\w+)=~?"(.*?)"', matchers):
            if label != "instance":
                assert set(wanted.split("|")) <= {sample.labels[label] for sample in samples}
    grouped = re.findall(r"\w+", " ".join(re.findall(r" by \((.*?)\)", query)))
    assert {*grouped, *re.findall(r"\{\{ ?(?:\$labels\.)?(\w+)", shown)} <= labels


def test_the_dashboard_shows_every_gauge():
    gauges = {PREFIX + name for name, series in metric_series().items() if series.kind == "gauge"}
    assert gauges <= set(re.findall(r"vllm:\w+", str(PANELS)))


def test_the_dockerfile():
    text = (DEPLOY / "Dockerfile").read_text()
    assert "was not run" in text and f"vllm-openai:v{SUPPORTED[-1]}." in text
    command = json.loads(re.search(r"^CMD (.*)", text, re.MULTILINE)[1])
    assert parse_settings(settings_in(shlex.join(command))).of(DiskSpec).writes_disk
    copied = " ".join(re.findall(r"^COPY (.*) \S+$", text, re.MULTILINE)).split()
    packages = {marker.parent.name for marker in ROOT.glob("*/py.typed")}
    assert packages <= set(copied) and all((ROOT / name).exists() for name in copied)


@pytest.mark.parametrize("name", ["kubernetes.yaml", "kuberay.yaml"])
def test_a_manifests_settings_fit_its_pod(name):
    text = (DEPLOY / name).read_text()
    tree = list(yaml.safe_load_all(text))
    (command,) = (*map(shlex.join, values(tree, "args")), *values(tree, "entrypoint"))
    settings = parse_settings(settings_in(command))
    assert settings.common.host_size < max(map(parse_size, values(tree, "memory")))
    assert settings.of(DiskSpec).disk_size < max(map(parse_size, values(tree, "storage")))
    assert str(settings.of(DiskSpec).disk_path[0].parent) in values(tree, "mountPath")
    ((program, *words),) = values(list(values(tree, "preStop")), "command")
    with open_store():
        assert (program, kvtier(*words).exit_code) == ("kvtier", 0)
    if "RayJob" in text:
        assert list(values(tree, "authOptions")) == [{"mode": "token"}] and "rayVersion" in text
    assert "was not run" in text
