"""How `kvtier check` finds a command in a script. Bash is the judge of what a script means."""

import json
import os
import subprocess
import sys

import pytest

from kvtier.cli._check.script import find_launch
from tests.operations.support import kvtier

SHOW = (
    "import json, os, sys;"
    "print(json.dumps([sys.argv[2:], os.getcwd(), {n: os.getenv(n) for n in 'ABC'}]))"
)


@pytest.fixture(autouse=True)
def _surroundings(tmp_path, monkeypatch):
    (tmp_path / "sub dir").mkdir()
    (program := tmp_path / "vllm").write_text(f"#!{sys.executable} -S\n{SHOW}")
    program.chmod(0o755)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setenv("C", "from outside")
    for name in ("A", "B", "UNSET"):
        monkeypatch.delenv(name, raising=False)


@pytest.mark.parametrize(
    "script",
    [
        "vllm serve m --port 1  # it's mine",
        "#!/bin/sh\nset -euo pipefail\n\n# vllm serve old\nexec vllm serve m \\\n\t--x a#b\\\nc\n",
        """vllm serve m --j '{"a": "$C `x`", "b": [1, 2]}' '' é""",
        """P=/k; vllm serve --j "{\\"p\\": \\"$P/${C}\\\\n\\", \\"q\\": \\"\\$P \\z\\"}" a\\ b""",
        "A=1 B='x y' vllm serve m",
        "A=1\nexport B=2 UNSET\nC=3\nvllm serve $A",
        "A=1; export A; unset C; env B=$A$A nohup vllm serve m",
        "A=old; A=new vllm serve $A",
        "A=1 true\nvllm serve m",
        'MORE="--a  1 --b" NONE=\nvllm serve m $MORE $NONE "$NONE" x$MORE"y" $C',
        'A=; vllm serve ${UNSET:-m} ${A:-d} "${A-d}" ${C:-d}',
        "cd 'sub dir' && A=~/x B=a~ vllm serve ~/m '~/n' ~ --p=~/q",
        "echo $(true) $UNSET > /dev/null\nvllm serve m 2>/dev/null --a 2 --b2 | cat &\nwait",
        "vllm serve m 2>&1 < /dev/null",
        'MORE=--a; MORE+=" --b $C"; export A+=1 C+=,more; B+=2 vllm serve m $MORE',
        "[ -d logs ] || mkdir logs\ncd 'sub dir' || exit 1\nA=1 && export A\nvllm serve m",
        "true && export A=1 &&\n  cd 'sub dir' && vllm serve m",
    ],
)
def test_it_reads_what_bash_would_run(script):
    launch = find_launch(script)
    ours = [launch.arguments, str(launch.folder), {n: launch.environment.get(n) for n in "ABC"}]
    assert ours == json.loads(subprocess.check_output(["bash", "-c", script]))


@pytest.mark.parametrize(
    "script",
    [
        "$ vllm serve m --a",
        "source .venv/bin/activate\nuv run /opt/bin/vllm serve m --a > log-$(date +%s).txt",
        "python3 -u -m vllm.entrypoints.openai.api_server m --a",
    ],
)
def test_other_ways_to_start_it(script):
    assert find_launch(script).arguments == ["m", "--a"]


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("vllm serve $UNSET", "$UNSET is not set"),
        ('vllm serve m --j "$(touch ran)"', "only a shell can tell what $(touch ran) is"),
        ("vllm serve `touch ran`", "only a shell can tell"),
        ("export A=$(touch ran)\nvllm serve m", "what $A is"),
        ("A=$(touch ran)\nvllm serve $A", "what $A is"),
        ('vllm serve m "$@"', "$@"),
        ("vllm serve ${C%/*}", "only a shell can tell"),
        ("vllm serve m --j <(touch ran)", "only a shell can read"),
        ("vllm serve models/*", "would expand"),
        ('vllm serve m --j {"a":1,"b":2}', "single quotes"),
        ("source ./env.sh\nvllm serve m", "`source`"),
        ("set -a\nA=1\nvllm serve m", "`set`"),
        ("if true; then\nvllm serve m\nfi", "`if`"),
        ("test -d absent && A=1\nvllm serve m", "if `A=1` runs"),
        ("true || export A=1 && vllm serve m", "if `export A=1` runs"),
        ("{ true; }\nvllm serve m --kv-transfer-config '{}'", "`{`"),
        ("[ -d logs ] || mkdir logs\nvllm serve $UNSET --kv-transfer-config '{}'", "$UNSET"),
        ('["vllm", "serve", "m", "--kv-transfer-config", "{}"]', "this is a list"),
        ('{"model": "m", "kv-transfer-config": {}}', "only that key's value"),
        ('{"kv_transfer_config": {"kv_role": "kv_both"}}', "only that key's value"),
        ("cd absent\nvllm serve m", "not a folder here"),
        ("docker run image vllm serve m", "`docker` decides"),
        ("docker run image --model m", "neither JSON"),
        ("vllm serve a &\nvllm serve b", "one at a time"),
        ("vllm serve m \\ \n  --port 1", "in line 1 does not continue"),
        ("vllm serve m\n  --port 1", "--port is not part of the command"),
        ("\nvllm serve m --j '{}", "line 2 is never closed"),
        ("apiVersion: v1\nspec:\n  args: [--kv-transfer-config, x]", "no kv-transfer-config"),
        ("kv-transfer-config:\n  kv_role: kv_both\n", "names no model"),
    ],
)
def test_what_only_a_shell_could_tell_gets_no_verdict_and_is_not_run(tmp_path, script, message):
    result = kvtier("check", "-", input=script)
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr
    assert not (tmp_path / "ran").exists()
