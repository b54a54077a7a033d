import re
import socket

import pytest
from rich.console import Console

from kvtier.cli._top.metrics import Watch, metrics_url
from kvtier.cli._top.view import draw
from kvtier.tiering._registry import metric_series
from kvtier.tiering._scheduler.metrics import PREFIX
from tests.operations.support import Metrics, kvtier, reported, serving

QUICK = "--interval", 0.05


def busy(**options):
    metrics = Metrics(**options)
    metrics.add("lookups", "", 4)
    metrics.add("lookup_tokens", "", 1000)
    metrics.add("hit_tokens", "cpu", 250)
    metrics.add("held_bytes", "cpu", 1 << 30)
    metrics.add("budget_bytes", "cpu", 4 << 30)
    metrics.add("faults", "flusher", 1)
    return metrics


def screen(engines, height=None):
    console = Console(width=80)
    with console.capture() as capture:
        console.print(draw(engines, height))
    return capture.get()


@pytest.mark.parametrize("typed", ["h:80", "http://h:80/", "http://h:80/v1", "http://h:80/metrics"])
def test_addresses(typed):
    assert metrics_url(typed) == "http://h:80/metrics"


@pytest.mark.parametrize("typed", ["8000", "", "tcp://h:5557", "h:port", "http://[", "h:99999"])
def test_what_is_no_address(typed):
    with pytest.raises(ValueError, match="such as http://"):
        metrics_url(typed)


def test_recent_figures_and_a_restart():
    current = [busy()]
    with serving(lambda: current[0]()) as url:
        watch, metrics = Watch([url]), current[0]
        assert "none lately (in all: flusher 1)" in screen(watch.poll())
        metrics.add("lookup_tokens", "", 1000)
        metrics.add("hit_tokens", "cpu", 750)
        metrics.add("transfer_bytes", "host_to_device", 4096)
        metrics.add("transfer_seconds", "host_to_device", 0.25)
        metrics.add("faults", "disk_error", 2)
        metrics.add("disk_state", "aside", 1)
        (figures,) = watch.poll()
        current[0] = Metrics()
        (restarted,) = watch.poll()
    tier, moved = figures["tiers"]["cpu"], figures["transfers"]["host_to_device"]
    assert (tier["hit_rate"], tier["recent_hit_rate"]) == (0.5, 0.75)
    assert moved["bytes_per_second"] == 4096 / figures["recent_seconds"]
    for text in ("####............", "75.0%", "250.0 ms", "disk set aside, disk_error +2"):
        assert text in screen([figures])
    assert (restarted["recent_seconds"], restarted["tiers"]["cpu"]["hit_rate"]) == (0, None)
    assert "No request yet" in screen([restarted])


def test_a_new_tier_that_is_set_aside_is_shown():
    status, page = busy()()
    page += b'vllm:kvtier_tape_state{engine="0",model_name="m",state="aside"} 1\n'
    with serving(lambda: (status, page)) as url:
        assert "tape set aside" in screen(Watch([url]).poll())


def test_the_view_leads_with_what_kvtier_adds():
    (metrics := busy()).add("hit_tokens", "gpu", 100)
    metrics.add("prefill_seconds_saved", "", 12.5)
    with serving(metrics) as url:
        lines = screen(Watch([url]).poll()).splitlines()
    assert lines[1] == "hit rate 35.0% with kvtier, 10.0% without; 12.5 s of prefill saved"


def test_the_prefill_saved_is_unknown_until_computing_has_been_measured():
    (metrics := busy()).add("prefill_seconds_saved", "", 0)
    with serving(metrics) as url:
        [figures] = Watch([url]).poll()
    assert figures["prefill_seconds_saved"] is None
    assert screen([figures]).splitlines()[1].endswith("; prefill saved: unknown")


def test_a_tier_that_refuses_most_new_blocks_is_named():
    (metrics := busy()).add("stored_blocks", "cpu", 1000)
    with serving(metrics) as url:
        watch = Watch([url])
        assert "refuses" not in screen(watch.poll())
        metrics.add("stored_blocks", "cpu", 10)
        metrics.add("dropped_blocks", "host_refused", 90)
        (figures,) = watch.poll()
    assert "host tier refuses 90% of new blocks" in screen([figures])
    assert "refuses most" in screen([figures] * 30, height=24)


def test_ranks_that_fell_back_to_plain_copies_are_named():
    (metrics := busy()).add("copy_paths", "dma", 3)
    with serving(metrics) as url:
        assert "plain" not in screen(Watch([url]).poll())
        metrics.add("copy_paths", "plain", 1)
        assert "slow plain copies on 1 of 4 ranks" in screen(Watch([url]).poll())


def test_each_rank_of_each_server_is_shown_though_one_is_down():
    with serving(busy(engines=2)) as url, socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        words = "top", url, f"127.0.0.1:{closed.getsockname()[1]}", *QUICK
        engines, result = reported(*words)["engines"], kvtier(*words)
    assert [engine.get("lookups") for engine in engines] == [4, 0, None]
    assert result.exit_code == 1 and "25.0%" in result.stdout and "no answer" in result.stdout
    crowded = screen(engines, height=24)
    assert len(crowded.splitlines()) == 7 and "25%  25%" in crowded


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        ((200, b"vllm:num_requests_running{} 0\n\xff"), "no kvtier metrics"),
        ((200, b"vllm:kvtier_lookups_total{} NaN\nvllm:kvtier_hits{} x"), "no kvtier metrics"),
        ((503, b""), "answered 503"),
    ],
)
def test_a_server_without_kvtier(answer, message):
    with serving(lambda: answer) as url:
        result = kvtier("top", url)
    assert result.exit_code == 1 and message in " ".join(result.stdout.split())


def test_a_models_name_stays_text():
    name = '[/b]é",engine="7"} 1\\\x1b[2J\n:smile:'
    with serving(busy(model=name)) as url:
        (engine,) = reported("top", url, *QUICK)["engines"]
    assert (engine["model"], engine["engine"]) == (name, "0")
    assert r'[/b]é",engine="7"} 1\\x1b[2J\n:smile:' in screen([engine])


def test_tiers_have_their_names_on_screen_and_their_labels_in_json():
    metrics = busy()
    metrics.add("hit_tokens", "gpu", 100)
    metrics.add("transfer_bytes", "host_to_device", 4096)
    with serving(metrics) as url:
        (engine,) = Watch([url]).poll()
    assert list(engine["tiers"]) == ["gpu", "cpu", "disk", "peer", "remote"]
    for text in (screen([engine]), screen([engine, engine], height=24)):
        assert "device" in text and "host" in text
        assert not any(word in text for word in ("gpu", "cpu", "GPU"))


def lacking(name):
    """The figures of a busy engine, from a server that drops the lines of one series."""
    lines = busy()()[1].splitlines(keepends=True)
    kept = b"".join(line for line in lines if not line.startswith(f"{PREFIX}{name}".encode()))
    with serving(lambda: (200, kept)) as url:
        (engine,) = reported("top", url, *QUICK)["engines"]
    return engine


@pytest.mark.parametrize("name", metric_series())
def test_any_series_may_be_missing(name):
    engine = lacking(name)
    assert "No request yet" not in screen([engine])
    assert len(screen([engine, engine], height=24).splitlines()) == 6


def test_a_missing_series_is_unknown_and_not_zero():
    engine = lacking("faults")
    assert engine["faults"] is None and "faults: ?" in screen([engine])
    assert re.search("not reported by this server: .*faults", screen([engine]))
    tiers = (engine := lacking("held_bytes"))["tiers"]
    assert (tiers["cpu"]["held_bytes"], tiers["peer"]["held_bytes"]) == (None, 0)
    assert "host ? 4GiB 25.0%" in " ".join(screen([engine]).split())
    assert lacking("hit_tokens")["tiers"]["cpu"]["hit_rate"] is None


def test_the_view_leads_with_why_tokens_were_computed_and_adds_engines_up():
    (first := busy()).add("computed_tokens", "continued", 50)
    first.add("computed_tokens", "evicted", 700)
    first.add("misses", "not_cached", 4)
    for size, tokens in ("present", 240), ("cpu_half", 140), ("cpu_2x", 540), ("cpu_4x", 640):
        first.add("estimated_hit_tokens", size, tokens)
    (second := busy()).add("lookup_tokens", "", 2000)
    second.add("computed_tokens", "new", 2750)
    with serving(first) as one, serving(second) as two:
        alone = screen(Watch([one]).poll())
        both = screen(Watch([one, two]).poll(), height=20)
        total = reported("top", one, two, *QUICK)["total"]
    assert alone.splitlines()[1] == "computed: evicted 70.0%, continued 5.0%"
    assert "if the host tier were: half -10.0, 2x +30.0, 4x +40.0" in alone
    assert "not_cached" not in alone and "disk tier were" not in alone
    assert both.startswith("all 2 engines  hit rate 12.5%\ncomputed: new 68.8%, evicted 17.5%")
    assert total["other_sizes"]["cpu"]["2x"] == pytest.approx(0.075)
