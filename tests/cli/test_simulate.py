import gzip
import json
import os
import pty
import random
import subprocess
import sys
from collections import OrderedDict
from itertools import combinations, takewhile
from xml.etree import ElementTree

import pytest
from typer.testing import CliRunner

from kvtier.cli._app import app
from kvtier.cli._check.capacity import plain_layout
from kvtier.cli._dry_run import ask
from kvtier.cli._dry_run.messages import Answer
from kvtier.cli._model_size import ModelSize, size_model
from kvtier.cli._simulate import command, records
from kvtier.cli._simulate.engine import Sizes
from kvtier.cli._simulate.reader import read_trace
from kvtier.cli._simulate.replay import Setup, replay
from tests.workloads import generate

LLAMA = {
    "model_type": "llama",
    "num_hidden_layers": 32,
    "hidden_size": 4096,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}
LAYER = 2 * 8 * 128 * 2  # Bytes for K and V.
BLOCK = 32 * LAYER * 512


def record(second, ids, tokens=None):
    lengths = {"input_length": tokens or 512 * len(ids), "output_length": 10}
    return {"timestamp": 1000 * second, **lengths, "hash_ids": ids}


# With room for all, 3 blocks hit. The third request ends in a partial block, which cannot.
RECORDS = [record(0, [1, 2]), record(1, [7, 8]), record(2, [1, 2], 1000), record(3, [1, 2, 3])]
TOKENS = 1024 + 1024 + 1000 + 1536
LINES = "".join(json.dumps(item) + "\n" for item in RECORDS)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    (tmp_path / "trace.jsonl").write_text(LINES)
    (tmp_path / "config.json").write_text(json.dumps(LLAMA))
    monkeypatch.chdir(tmp_path)
    # What vLLM answers for LLAMA, without the wait. test_model_size.py asks the real one.
    monkeypatch.setattr(ask, "_run", lambda _: Answer(geometry=plain_layout(32 * LAYER, 64)))
    return tmp_path


def run(options, trace="trace.jsonl"):
    return CliRunner().invoke(app, ["simulate", trace, *options.split()], catch_exceptions=False)


def save(folder, items):
    (folder / "trace.jsonl").write_text("".join(json.dumps(item) + "\n" for item in items))


def report(options):
    result = run(f"{options} --json")
    assert (result.exit_code, result.stderr) == (0, "")
    return json.loads(result.stdout)


def refusal(options, trace="trace.jsonl"):
    result = run(options, trace)
    assert (result.exit_code, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    return result.stderr


@pytest.mark.parametrize(("tokens", "hits"), [(0, 0), (1024, 1), (1536, 2), (10**15, 3)])
def test_hit_rate_counts_the_full_blocks_of_the_cached_prefix(tokens, hits):
    assert report(f"--capacity-tokens {tokens} --policy lru")["hit_rate"] == hits * 512 / TOKENS


@pytest.mark.parametrize("sizes", [Sizes(host=150), Sizes(device=150), Sizes(60, 90)])
def test_lru_over_device_and_host_is_one_lru_of_their_sum(sizes):
    trace, cache, hits = generate("chat", 500, 512), OrderedDict(), 0
    for request in trace.requests:
        hashes = request.hashes.tolist()
        hits += len(list(takewhile(cache.__contains__, hashes)))
        for block in reversed(hashes):
            cache[block] = cache.pop(block, None)
        while len(cache) > 150:
            cache.popitem(last=False)
    result = replay(trace, Setup(sizes, "lru"), with_bound=True)
    assert sum(result.hit_tokens.values()) == hits * 512
    assert 0 < result.hit_rate <= result.bound
    assert (result.hit_rate == result.bound) == (sizes.host == 0)


@pytest.mark.parametrize(("blocks", "hits"), [(0, 0), (1, 2), (2, 3), (9, 3)])
def test_the_bound_keeps_what_is_needed_soonest(folder, blocks, hits):
    trace = read_trace(folder / "trace.jsonl", 512)
    assert replay(trace, Setup(Sizes(host=blocks)), with_bound=True).bound == hits * 512 / TOKENS


def best_of_all_choices(prompts, device_size, host_size):
    """The hits of the best host tier behind an LRU device, by trying every choice that it has."""
    device, best = OrderedDict(), {frozenset(): 0}
    for prompt in prompts:
        blocks = [prompt[: n + 1] for n in range(len(prompt))]
        before = set(device)
        for block in reversed(blocks):
            device[block] = device.pop(block, None)
        evicted = {device.popitem(last=False)[0] for _ in range(len(device) - device_size)}
        after = {}
        for host, hits in best.items():
            hits += len(list(takewhile((before | host).__contains__, blocks)))
            offered = host - set(blocks) | evicted
            for kept in map(frozenset, combinations(offered, min(host_size, len(offered)))):
                after[kept] = max(after.get(kept, 0), hits)
        best = after
    return max(best.values())


@pytest.mark.parametrize("seed", range(10))
def test_the_bound_is_what_the_best_choices_reach_behind_the_device(folder, seed):
    rng = random.Random(seed)
    prompts = [tuple(rng.choices(range(3), k=rng.randint(1, 3))) for _ in range(14)]
    save(folder, [record(n, list(prompt)) for n, prompt in enumerate(prompts)])
    trace = read_trace(folder / "trace.jsonl", 512)
    bound = replay(trace, Setup(Sizes(3, 2)), with_bound=True).bound
    assert round(bound * trace.input_tokens / 512) == best_of_all_choices(prompts, 3, 2)


def timed(second, ids, seconds):
    return record(second, ids) | {"duration_ms": 1000 * seconds}


def on_device(blocks, host=0):
    return f"--bytes-per-token 1 --device-size {512 * blocks}B --host-size {512 * host}B"


@pytest.mark.parametrize(("seconds", "hits"), [(0.5, 2), (100, 1)])
def test_running_requests_take_room_on_the_device(folder, seconds, hits):
    """Each request needs a third block, for its answer."""
    prompts = [[1, 2], [3, 4], [5, 6], [1, 2]]
    durations = [0.5, seconds, 0.5, 0.5]
    save(folder, map(timed, range(4), prompts, durations))
    result = report(on_device(7))
    assert result["hit_tokens"]["device"] == 512 * hits
    assert not result["upper_estimate"] and result["queue_seconds"] == {"mean": 0, "p99": 0}


def test_requests_wait_for_room_in_order_and_keep_their_blocks(folder):
    prompts = [[1, 2], [3, 4], [5, 6], [7, 8], [1, 2]]
    save(folder, [timed(0, ids, 10) for ids in prompts])
    result = report(f"{on_device(3, host=2)} --policy lru")
    assert (result["hit_tokens"]["host"], result["queue_seconds"]["mean"]) == (1024, 20)
    text = run(on_device(3, host=2)).stdout
    assert "Queued for room on the device: 20 s on average" in text and "estimate" not in text


@pytest.mark.parametrize(("third", "waited"), [([2, 3], 0), ([4, 5], 1)])
def test_a_next_turn_comes_only_after_the_answer_before_it(folder, third, waited):
    """The second request waits 10 s, so in the file's time the third would find it running."""
    save(folder, [timed(0, [1], 10), timed(0, [2], 5), timed(14, third, 1)])
    assert report(on_device(3))["queue_seconds"]["mean"] == pytest.approx((10 + waited) / 3)


def test_requests_that_share_a_prefix_share_its_room(folder):
    save(folder, [timed(0, [1, 2, 3, 4], 10)] * 3)
    assert report(on_device(7))["queue_seconds"]["mean"] == 0
    assert report(on_device(6))["queue_seconds"]["mean"] == pytest.approx(10 / 3)


def test_a_request_that_is_too_long_runs_alone_and_is_named(folder):
    save(folder, [timed(0, [1], 10), timed(0, [2, 3, 4, 5], 10), timed(0, [6], 10)])
    assert report(on_device(4))["queue_seconds"]["mean"] == 10
    assert "Too long for the device, and each run alone: 1 request" in run(on_device(4)).stdout


def test_a_replay_in_no_time_says_that_it_is_an_upper_estimate(folder):
    assert report(on_device(4))["upper_estimate"]
    assert "upper estimate" in (text := run(on_device(4)).stdout) and "no duration_ms" in text
    save(folder, [timed(0, [1], 10)])
    assert "give --device-size" in run("--capacity-tokens 9999").stdout


@pytest.mark.parametrize("routing", ["round-robin", "best-match", "pool"])
def test_a_timed_fleet_stays_under_its_bound(routing):
    trace = generate("agent loops", 400, 512)
    trace = trace._replace(requests=[each._replace(duration=9.0) for each in trace.requests])
    result = replay(trace, Setup(Sizes(60, 40), engines=2, routing=routing), with_bound=True)
    assert 0.2 < result.hit_rate < result.bound and result.waits.mean > 0


def test_tiers_in_bytes_and_disk_writes():
    options = f"--model . --device-size {2 * BLOCK} --host-size {BLOCK} --disk-size 1GiB"
    result = report(options)
    assert result["capacity_tokens"] == {"device": 1024, "host": 512, "disk": 8192, "remote": 0}
    assert result["hit_tokens"] == {"device": 512, "host": 512, "disk": 512, "peer": 0, "remote": 0}
    assert result["disk_written_bytes"] == 5 * BLOCK
    text = run(options).stdout
    assert [line.split()[0] for line in text.splitlines()[2:5]] == ["device", "host", "disk"]
    assert "Written to disk: 320MiB" in text


@pytest.mark.parametrize(("routing", "hits"), [("round-robin", 1), ("best-match", 3), ("pool", 3)])
def test_routing_decides_what_an_engine_finds(routing, hits):
    result = report(f"--capacity-tokens 9999 --engines 2 --routing {routing}")
    assert result["hit_rate"] == hits * 512 / TOKENS
    assert result["hit_tokens"]["peer"] == (1024 if routing == "pool" else 0)


def test_a_pool_lends_from_the_device():
    sizes = f"--model . --device-size {9 * BLOCK} --engines 2 --routing pool"
    result = report(f"{sizes} --host-size {BLOCK}")
    assert result["hit_tokens"] == {"device": 512, "host": 0, "disk": 0, "peer": 1024, "remote": 0}
    assert "a real pool also needs a host tier" in run(sizes).stderr


@pytest.mark.parametrize(("blocks", "lent"), [(7, 0), (8, 128)])
def test_a_pool_fetches_no_fewer_tokens_than_a_real_one(folder, blocks, lent):
    save(folder, [record(n, list(range(blocks)), 16 * blocks) for n in range(2)])
    result = report("--capacity-tokens 9999 --engines 2 --routing pool --block-size 16")
    assert result["hit_tokens"]["peer"] == lent


def test_best_match_leaves_a_busy_engine(folder):
    (folder / "trace.jsonl").write_text((json.dumps(record(0, [1])) + "\n") * 40)
    result = report("--capacity-tokens 9999 --engines 2 --routing best-match")
    assert result["hit_rate"] == 38 / 40


def test_a_sweep_is_reported_and_drawn(folder):
    result = report("--capacity-tokens 1024 --plot rates.svg")
    sweep = result["sweep"]
    assert [point["capacity_tokens"]["host"] for point in sweep] == [512, 1024, 2048, 4096, 8192]
    assert result["hit_rate"] == sweep[1]["hit_rate"] < sweep[1]["clairvoyant_hit_rate"]
    lines = ElementTree.parse(folder / "rates.svg").findall("{*}polyline")
    assert [len(line.get("points").split()) for line in lines] == [5, 5, 5]
    assert run("").stdout.splitlines()[-1].split()[:4] == ["2,048", "33.5%", "33.5%", "33.5%"]


@pytest.mark.parametrize(
    "saved",
    [
        gzip.compress(LINES.encode()),
        LINES.encode("utf-8-sig"),
        LINES.replace("\n", "\r\n\r\n").encode("utf-16"),
        f"# café\n{LINES}".replace("\n", "\r").encode("cp1252"),
        json.dumps(RECORDS, indent=2).encode(),
        LINES.replace("1024", '"1024"').replace("[1, 2]", '[1.0, "2"]').upper().encode(),
        LINES.replace('"timestamp"', '"other"').encode(),
    ],
    ids=["gzip", "bom", "windows", "legacy", "array", "spellings", "untimed"],
)
def test_reads_traces_as_people_save_them(folder, saved):
    (folder / "trace.jsonl").write_bytes(saved)
    assert report("--capacity-tokens 9999")["hit_rate"] == 3 * 512 / TOKENS


def test_an_id_after_another_prefix_is_another_block(folder):
    (folder / "trace.jsonl").write_text(json.dumps([record(0, [1, 2]), record(1, [2, 1])]))
    assert report("--capacity-tokens 9999")["hit_rate"] == 0


def test_timestamps_out_of_order_are_pointed_out(folder):
    (folder / "trace.jsonl").write_text(json.dumps(RECORDS[::-1]))
    result = run("--capacity-tokens 9999")
    assert "timestamps go backwards" in result.stderr and " in 3 s " in result.stdout


def stamped(stamps, **fields):
    return [record(0, [n]) | {"timestamp": stamp} | fields for n, stamp in enumerate(stamps)]


NOON = 1_780_315_200  # 2026-06-01T12:00:00Z


@pytest.mark.parametrize(
    ("stamps", "options", "unit"),
    [
        ([0, 90_000], "", "ms"),
        ([0.5, 90.5], "--time-unit s", "s"),
        ([0, 90 * 10**6], "--time-unit us", "us"),
        ([NOON, NOON + 90], "", "s"),
        ([NOON, NOON + 90_000], "--time-unit ms", "ms"),
        ([NOON * 1000, str(NOON * 1000 + 90_000)], "", "ms"),
        ([NOON * 10**6, (NOON + 90) * 10**6], "", "us"),
        ([NOON * 10**9, NOON + 90], "", "ns"),
        (["2026-06-01T12:00:00Z", "2026-06-01T14:01:30.000000000+02:00"], "", "iso"),
        (["2026-06-01 12:00:00", "2026-06-01 12:01:30 UTC"], "--time-unit ms", "iso"),
        (["2026-06-01T12:00:00Z", NOON + 90], "", "iso"),
    ],
)
def test_times_of_every_kind_give_the_same_length(folder, stamps, options, unit):
    save(folder, stamped(stamps))
    result = report(f"--capacity-tokens 9999 {options}")
    assert (result["seconds"], result["time_unit"]) == (pytest.approx(90), unit)
    assert "in 90 s (0.0222 requests a second)" in run(options).stdout.splitlines()[0]


@pytest.mark.parametrize(
    ("stamps", "message"),
    [
        (["2026-06-01T12:00:00Z", 5], "not of the first record's kind"),
        ([5, "2026-06-01T12:00:00Z"], "not of the first record's kind"),
        ([5, "06/01/2026 12:00"], "or an ISO 8601 time"),
        ([5, None], "timestamp is missing"),
    ],
)
def test_times_that_cannot_be_compared_are_refused(folder, stamps, message):
    save(folder, stamped(stamps))
    assert "line 2: " in (error := refusal("")) and message in error


DISK = "--model . --disk-size 1TiB"


@pytest.mark.parametrize(
    ("step", "unit", "misread"), [(2, "s", "58 ms"), (2e9, "ns", "671.3 days")]
)
def test_a_wrong_unit_is_objected_to_and_gives_no_daily_figure(folder, step, unit, misread):
    save(folder, stamped(step * n for n in range(30)))
    wrong, right = run(DISK), run(f"{DISK} --time-unit {unit}")
    assert f"30 requests in {misread}" in wrong.stderr and "give --time-unit" in wrong.stderr
    assert wrong.exit_code == 0 and "a day" not in wrong.stdout
    assert not json.loads(run(f"{DISK} --json").stdout)["plausible_pace"]
    assert right.stderr == "" and "is 2.73TiB a day" in right.stdout  # 30 blocks in 58 s.


def test_a_given_unit_is_trusted_further_but_not_blindly(folder):
    save(folder, stamped(range(30)))
    assert report(f"{DISK} --time-unit ms")["requests_per_second"] == pytest.approx(30 / 0.029)
    assert "implausible" in run(f"{DISK} --time-unit ns").stderr


def test_bailians_fields_mean_seconds(folder):
    save(folder, stamped((n / 2 for n in range(30)), chat_id=1, parent_chat_id=-1))
    result = run(DISK)
    assert " in 14.5 s " in result.stdout and "read as seconds" in result.stderr


def test_a_trace_without_times_gets_no_daily_figure(folder):
    save(folder, stamped([None] * 30))
    assert "with no timestamps" in (text := run(DISK).stdout) and "a day" not in text


@pytest.mark.parametrize(
    ("kinds", "words"),
    [
        ([], None),
        (["window"], "sliding-window layers"),
        (["chunked", "recurrent"], "chunked-attention and recurrent layers"),
    ],
)
@pytest.mark.parametrize("size", ["--host-size 1GiB", "--sweep"])
def test_layers_that_are_not_simulated_are_named(monkeypatch, kinds, words, size):
    model = ModelSize(1024, frozenset(["full", *kinds]))
    monkeypatch.setattr(command, "size_model", lambda *_: model)
    assert report(f"--model . {size}")["layers_not_simulated"] == kinds
    text = run(f"--model . {size}").stdout
    assert f"Not simulated: this model's {words}" in text if words else "Not" not in text


@pytest.mark.slow
def test_a_window_in_a_models_config_is_noticed(folder, warm_vllm):
    config = LLAMA | {"model_type": "mistral", "sliding_window": 4096}
    config |= {"architectures": ["MistralForCausalLM"], "num_hidden_layers": 2}
    (folder / "config.json").write_text(json.dumps(config))
    assert report("--model . --host-size 1GiB")["layers_not_simulated"] == ["window"]


@pytest.mark.parametrize("piece", [1, 7, 50])
def test_records_and_lines_do_not_depend_on_where_pieces_end(folder, monkeypatch, piece):
    monkeypatch.setattr(records, "_PIECE_CHARACTERS", piece)
    items = [{"a": [1.5e3, True, None]}, {"b": 'é"\n😀'}, {"c": 12345}]
    first, second, third = json.dumps(items[0], indent=1), *map(json.dumps, items[1:])
    (path := folder / "x").write_text(f"// note\n```\n[{first},\n\n{second}, {third}]\n```\n{{]\n")
    found = records.read_records(path)
    assert [next(found) for _ in items] == list(zip([3, 11, 11], items, strict=True))
    ((line, bad),) = found
    assert line == 13 and bad.problem.startswith("'{]' is not valid JSON")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"timestamp": 9, "input_le', "not valid JSON"),
        ("\x1b[2J", "not valid JSON"),
        ("17", "expected an object"),
        (json.dumps(record(9, [1]) | {"hash_ids": None}), "hash_ids is missing"),
        (json.dumps(record(9, [[1]])), "hash_ids must be a list"),
        (json.dumps(record(9, [1], -5)), "input_length must be"),
        (json.dumps(record(9, [1], 1.5)), "input_length must be"),
        (json.dumps(record(9, [1]) | {"duration_ms": -1}), "duration_ms must be"),
        (json.dumps(record(9, [1]) | {"duration_ms": "inf"}), "duration_ms must be"),
        (json.dumps(record(9, [1]) | {"finish_reason": ["stop"]}), "finish_reason must be"),
        (json.dumps(record(float("nan"), [1])), "timestamp must be"),
        (json.dumps(record(1e15, [1])), "milliseconds"),
        (json.dumps(record(9, [1, 2, 3], 48)), "--block-size"),
    ],
)
def test_names_the_line_of_a_bad_record(folder, line, message):
    (folder / "trace.jsonl").write_text(f"{LINES}\n{line}\n{LINES}")
    error = refusal("--capacity-tokens 9999")
    assert "trace.jsonl, line 6: " in error and message in error and "\x1b" not in error


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        (b"", "no requests"),
        (gzip.compress(LINES.encode())[:-12], "cannot read"),
        (LINES.replace(": 0,", ": null,").encode(), "line 2: it has a timestamp"),
    ],
    ids=["empty", "cut short", "partly timed"],
)
def test_refuses_a_broken_file(folder, saved, message):
    (folder / "trace.jsonl").write_bytes(saved)
    assert message in refusal("")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--host-size 1GiB", "--host-size needs --model"),
        ("--model . --disk-size lots", "--disk-size: 'lots' is not a size"),
        ("--model . --host-size 1GiB --capacity-tokens 5", "not both"),
        ("--model ./nowhere", "cannot read nowhere"),
        ("--model trace.jsonl", "not valid JSON"),
        ("--model . --kv-dtype int3", "not a known KV dtype"),
        ("--time-unit hours", "one of s, ms, us, ns"),
        ("--policy arc", "one of adaptive, lru"),
        ("--routing random", "one of round-robin, best-match, pool"),
        ("--plot rates.png", "should end in .svg"),
        ("--plot nowhere/rates.svg", "not a folder"),
    ],
)
def test_a_mistake_gets_one_message(options, message):
    assert message in refusal(options)


def test_a_missing_trace_is_named_as_text():
    assert "cannot read \\x1b[31mgone: No such file" in refusal("", "\x1b[31mgone")


def test_shows_progress_on_a_terminal():
    ours, theirs = pty.openpty()
    program = [sys.executable, "-c", "from kvtier.cli._app import main; main()", "simulate"]
    with open(ours, "rb", buffering=0) as terminal, open(theirs, "wb") as stderr:
        output = subprocess.check_output(
            [*program, "trace.jsonl", "--capacity-tokens=0", "--json"],
            stderr=stderr,
            env=os.environ | {"TERM": "xterm"},
        )
        stderr.close()
        assert b"Replaying" in terminal.read(1 << 16)
    assert json.loads(output)["hit_rate"] == 0


def test_a_hub_name_is_looked_up_only_if_the_library_is_there(monkeypatch):
    hub = type(sys)("huggingface_hub")
    hub.hf_hub_download = lambda name, file: {"org/model": file}[name]
    monkeypatch.setitem(sys.modules, "huggingface_hub", hub)
    assert size_model("org/model").bytes_per_token == 32 * LAYER
    assert "the hub did not give its config" in refusal("--model org/other")
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    assert "install huggingface_hub" in refusal("--model org/model")


def test_a_bucket_serves_every_engine_in_whole_spans(folder):
    save(folder, [record(n, [1, 2, 3, 4, 5], 5 * 128) for n in range(2)])
    options = "--block-size 128 --bytes-per-token 1 --engines 2 --host-size 9999B"
    assert report(options)["hit_rate"] == 0
    assert report(f"{options} --remote-size 9999B")["hit_tokens"]["remote"] == 512
    assert report(f"{options} --remote-size 256B")["hit_tokens"]["remote"] == 256


def test_a_tenants_share_keeps_a_noisy_one_from_evicting_the_others(folder):
    quiet = record(0, [1, 2]) | {"tenant": "quiet"}
    noisy = [record(0, [n, 0]) | {"tenant": "noisy"} for n in range(20)]
    save(folder, [quiet, *noisy, quiet])

    def hits(options):
        tenants = report(f"--capacity-tokens {512 * 10} --policy lru {options}")["tenants"]
        return {each["tenant"]: each["hit_tokens"] for each in tenants}

    assert hits("") == {"noisy": 0, "quiet": 0}
    assert hits("--tenant-share 0.5") == {"noisy": 0, "quiet": 1024}
    assert "above 0 and at most 1" in refusal("--tenant-share 0")


def test_a_recorded_answers_blocks_are_cached(folder):
    first = record(0, [1], 16) | {"block_size": 16, "output_length": 17, "output_hash_ids": [2]}
    save(folder, [first, record(1, [1, 2, 3], 48)])
    assert report("--capacity-tokens 999")["hit_tokens"]["host"] == 32
    assert "leave out --block-size" in refusal("--block-size 64")
