"""Answers `kvtier check`'s questions in forks of one process, which has imported vLLM once."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import msgspec

from kvtier.cli._dry_run.messages import Answer, Question
from tests import forked, models
from tests.engines import engine_env

# What a test's own process has beyond these is what its command has set.
_INHERITED = set(os.environ.items())


def said(report, level, subject):
    chosen = (f for f in report["findings"] if (f["level"], f["subject"]) == (level, subject))
    return " ".join(finding["message"] for finding in chosen)


class StandInForker(forked.Forker):
    """Its vLLM has the stand-in for a GPU, in place of the CPU host."""

    def __init__(self, folder):
        self._process = subprocess.Popen(
            [sys.executable, "-m", __name__],
            env=engine_env(KVTIER_CPU_HOST="0", HF_MODULES_CACHE=str(folder)),
            cwd=Path(__file__).parents[2],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )


def ask_in(forker):
    """A replacement for the function that starts a new process for each question."""

    def ask(question):
        variables = dict(set(os.environ.items()) - _INHERITED)
        stood_in = isinstance(forker, StandInForker)
        reply = forker(_answer, msgspec.to_builtins(question), variables, os.getcwd(), stood_in)
        return msgspec.convert(reply, Answer)

    return ask


def _answer(question, variables, folder, stood_in):
    from kvtier.cli._dry_run._vllm.steps import answer

    os.environ.update(variables)
    os.chdir(folder)
    return msgspec.to_builtins(answer(msgspec.convert(question, Question), stood_in))


def _serve():
    from kvtier.cli._dry_run._vllm.stand_in import choose_platform

    choose_platform(elsewhere=True)
    from vllm import plugins

    # One run makes the imports that all share. Plugins are left for each fork to load.
    plugins.plugins_loaded = True
    with tempfile.TemporaryDirectory() as folder:
        question = Question([str(models.llama(folder))], needs_kvtier=False)
        assert _answer(msgspec.to_builtins(question), {}, os.getcwd(), True)["geometry"]
    plugins.plugins_loaded = False
    forked._serve()
    os._exit(0)  # Unloading vLLM takes seconds.


if __name__ == "__main__":
    _serve()
