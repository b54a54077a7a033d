import json
import signal
import subprocess
import sys

import pytest
import typer
from msgspec.structs import replace
from typer.testing import CliRunner

from kvtier.cli._events import _line, _record, events
from kvtier.events import Cleared, Fault, Message, Removed, Updated

from .support import CREATED, HEADER, prompt


def run(*arguments):
    app = typer.Typer()
    app.command()(events)
    return CliRunner().invoke(app, arguments)


@pytest.mark.parametrize("form", [(), ("--json",)])
def test_tokens_are_printed_only_on_request(publish, cache, form):
    cache.put(777, ("cpu", "disk"))
    address, tokens = publish(cache).address, ", ".join(map(str, prompt(777)[:12]))
    plain, asked = run(address, "--once", *form), run(address, "--once", "--tokens", *form)
    assert plain.exit_code == asked.exit_code == 0
    assert "stored" in plain.output
    assert tokens not in plain.output
    assert tokens in asked.output


def test_json_lines_carry_the_wires_fields(publish, cache):
    cache.put(1)
    output = run(publish(cache).address, "--once", "--json").output
    records = [json.loads(line) for line in output.splitlines()]
    assert [record["type"] for record in records] == ["recovering", "created", "stored", "synced"]
    assert records[2]["block_hashes"] == cache.held[1].block_hashes
    assert (records[2]["id"], records[2]["engine_id"]) == (1, "engine")


@pytest.mark.parametrize(
    ("event", "text"),
    [
        (replace(CREATED, model="\x1b[2J[red]é\n"), r"\x1b[2J[red]é\n; room"),
        (
            Updated([1, 2], 0, ("gpu",), ("cpu", "disk"), 35, 9),
            "device -> host+disk, priority 35 -> 9",
        ),
        (Removed([255], 1), "1 block from 00000000000000ff (group 1)"),
        (Cleared(("gpu",)), "cleared    device"),
        (Fault("malformed", "why"), "malformed: why"),
    ],
)
def test_lines_are_readable_and_only_text(event, text):
    message = Message("a", event) if isinstance(event, Fault) else Message("a", event, 1, HEADER)
    line = _line(_record(message, tokens=False))
    assert text in line
    assert line.isprintable()


def test_a_bad_address_and_an_absent_engine_fail(folder):
    bad, absent = run("5557"), run(f"ipc://{folder}/none", "--once")
    assert (bad.exit_code, absent.exit_code) == (2, 1)
    assert "tcp://HOST:PORT" in bad.output
    assert "no heartbeat" in absent.output


@pytest.mark.parametrize("ending", ["interrupt", "closed pipe"])
def test_following_ends_quietly(publish, cache, ending):
    publisher = publish(cache)
    main = "from kvtier.cli._app import main; main()"
    command = [sys.executable, "-c", main, "events", publisher.address]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        try:
            assert any(b"synced" in line for line in process.stdout)
            if ending == "interrupt":
                process.send_signal(signal.SIGINT)
            else:
                process.stdout.close()
                cache.put(1)
                publisher.wake()
            assert (process.wait(20), process.stderr.read()) == (0, b"")
        finally:
            process.kill()
