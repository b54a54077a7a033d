"""How `kvtier check` reads one plain command. Bash is the judge of what a command means."""

import json
import os
import subprocess
import sys

import pytest

from kvtier.cli._check.read_input import read_input
from kvtier.cli._dry_run.messages import Program
from tests.operations.support import kvtier

SHOW = "import json, os, sys; print(json.dumps([sys.argv[2:], {n: os.getenv(n) for n in 'AB'}]))"


@pytest.fixture(autouse=True)
def _a_vllm_that_shows_its_arguments(tmp_path, monkeypatch):
    program = tmp_path / "vllm"
    program.write_text(f"#!{sys.executable} -S\n{SHOW}")
    program.chmod(0o755)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    for name in "AB":
        monkeypatch.delenv(name, raising=False)


def launch_in(argument):
    with read_input(str(argument), has_model=False) as launch:
        return launch


@pytest.mark.parametrize(
    "command",
    [
        "vllm serve m --port 1  # it's mine",
        "# vllm serve old\n\nvllm serve m \\\n\t--x a#b\\\nc \\\n--y\n\n# That's all.\n",
        """vllm serve m --j '{"a": "$C `x` \\\n",\n "b": [1, 2]}' '' é --k='{"a": "#;"}'""",
        """vllm serve --j "{\\"p\\": \\"it's\\\\n\\"}" a\\ b \\; '|'""",
        "A=1 B='x y' ./vllm serve m C=2",
    ],
)
def test_it_reads_what_bash_would_run(command):
    launch = launch_in(command)
    ours = [launch.arguments, {name: launch.variables.get(name) for name in "AB"}]
    assert ours == json.loads(subprocess.check_output(["bash", "-c", command]))


@pytest.mark.parametrize(
    ("command", "program"),
    [
        ("$ vllm serve m --a", Program.SERVE),
        ("/opt/bin/python3.12 -m vllm.entrypoints.cli.main serve m --a", Program.SERVE),
        ("python3 -m vllm.entrypoints.openai.api_server m --a", Program.API_SERVER),
    ],
)
def test_other_ways_to_start_it(command, program):
    launch = launch_in(command)
    assert (launch.program, launch.arguments) == (program, ["m", "--a"])


def test_windows_line_ends_are_read_with_a_warning(tmp_path):
    file = tmp_path / "command.txt"
    file.write_text("vllm serve m \\\n  --a\n", "utf-8-sig", newline="\r\n")
    launch = launch_in(file)
    assert launch.arguments == ["m", "--a"] and "Windows line ends" in launch.warning


@pytest.mark.parametrize(
    "script",
    [
        "#!/bin/sh\nvllm serve m",
        "export A=1\nvllm serve m",
        "vllm serve m\n  --port 1",
        "vllm serve a &\nvllm serve b",
        "vllm serve m; touch ran",
        "vllm serve m > ran",
        "vllm serve $A",
        'vllm serve m --j "$(touch ran)"',
        "vllm serve `touch ran`",
        "vllm serve m --j <(touch ran)",
        "vllm serve models/*",
        "vllm serve ~/m",
        'vllm serve m --j {"a":1,"b":2}',
        "vllm serve m --j '{}",
        "echo Starting vllm serve",
        "docker run image --model m",
        "{ true; }\nvllm serve m --kv-transfer-config '{}'",
        'LAUNCH=(\n  vllm serve m\n)\n"${LAUNCH[@]}"',
        '["vllm", "serve", "m", "--kv-transfer-config", "{}"]',
        "apiVersion: v1\nspec:\n  args: [--kv-transfer-config, x]\n---\nkind: Service",
    ],
)
def test_what_needs_a_shell_is_not_run_and_gets_the_form_that_checks_it(tmp_path, script):
    result = kvtier("check", "-", input=script)
    assert (result.exit_code, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    assert "KVTIER_CHECK=1 bash start.sh" in result.stderr
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("vllm serve m \\ \n  --port 1", "does not continue the line"),
        ('{"model": "m", "kv-transfer-config": {}}', "only that key's value"),
        ('{"kv_transfer_config": {"kv_role": "kv_both"}}', "only that key's value"),
        ("kv-transfer-config:\n  kv_role: kv_both\n", "names no model"),
        ("model: m\nkv-transfer-config: {", "not valid YAML"),
    ],
)
def test_a_mistake_in_the_input_is_named(text, message):
    result = kvtier("check", "-", input=text)
    assert (result.exit_code, result.stdout) == (2, "") and message in result.stderr
