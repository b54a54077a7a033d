"""Finds the `vllm serve` command in a script, with the variables and the folder that it gets."""

import contextlib
import os
import re
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from .shell import ASSIGNMENT, Word, commands

_SERVE = re.compile(r"(^|/)vllm serve$|^-m vllm\.entrypoints\.[\w.]*api_server(\.entry)?$")
# They start the command as it is. Any other program may give it another machine or environment.
_WRAPPERS = re.compile(r"\$|exec|nohup|time|env|uv|run|(.*/)?python[\d.]*|-u")
# These change what later commands see, or whether they run.
_SHELL_ONLY = re.compile(
    r"if|for|while|until|case|function|\{|source|\.|eval|alias|declare|typeset|readonly|local|read"
    r"|pushd|popd"
)


class Launch(NamedTuple):
    arguments: list[str]
    environment: dict[str, str]
    folder: Path

    @contextlib.contextmanager
    def surroundings(self) -> Iterator[None]:
        """Makes this process see what the command would."""
        before = dict(os.environ)
        with contextlib.chdir(self.folder):
            try:
                _replace_environment(self.environment)
                yield
            finally:
                _replace_environment(before)


def _replace_environment(variables: dict[str, str]) -> None:
    os.environ.clear()
    os.environ.update(variables)


def find_launch(script: str) -> Launch:
    """Flags alone count as those of `vllm serve`. Raises `ValueError` for what it cannot tell."""
    state = _State()
    launch = None
    for joiner, words in commands(script, state.variables):
        if not launch:
            state.join(joiner)
        texts = [word.text for word in words]
        pairs = (f"{first} {second}" for first, second in pairwise(texts))
        at = next((n for n, pair in enumerate(pairs) if _SERVE.search(pair)), None)
        if at is None and not texts[0].startswith("--"):
            if not launch:
                state.follow(words)
        elif launch and at is None:
            raise ValueError(f"{texts[0]} is not part of the command: end the line above with \\")
        elif launch:
            raise ValueError("it has several `vllm serve` commands: check one at a time")
        elif at is None:
            launch = state.launch([], words)
        else:
            launch = state.launch(words[:at], words[at + 2 :])
    if not launch:
        raise ValueError(
            "this is neither JSON, nor a `vllm serve` command, nor that command's --config file"
        )
    return launch


class _State:
    """What the commands before `vllm serve` leave behind."""

    def __init__(self) -> None:
        self.variables: dict[str, str | None] = dict(os.environ)
        self._exported = set(os.environ)
        self._folder = Path.cwd()
        # Of the chain of `&&` and `||` that is being read.
        self._may_fail = self._has_or = False
        self._conditional: str | None = None  # A change in it that may not be made.

    def join(self, joiner: str) -> None:
        """A change that is followed only by `&&` has been made whenever vLLM starts."""
        if self._conditional and (joiner != "&&" or self._has_or):
            raise ValueError(f"only a shell can tell if `{self._conditional}` runs: decide it")
        in_chain = joiner in ("&&", "||")
        self._may_fail &= in_chain
        self._has_or = in_chain and (self._has_or or joiner == "||")

    def follow(self, words: list[Word]) -> None:
        program, *rest = words = words[1:] if words[0].text == "$" and words[1:] else words
        if all(ASSIGNMENT.match(word.bare) for word in words):
            self._assign(words)
        elif program.text == "export":
            self._exported.update(self._assign(rest))
        elif program.text == "unset":
            for word in rest:
                self.variables.pop(word.value(), None)
        elif program.text == "cd" and len(rest) == 1:
            self._folder = Path(os.path.normpath(self._folder / rest[0].value()))
            self.variables["PWD"] = str(self._folder)
        elif self._needs_a_shell(program.text, " ".join(word.text for word in rest)):
            raise ValueError(f"only a shell can follow `{program.text}`: give the command alone")
        else:
            self._may_fail = True
            return
        if self._may_fail or self._has_or:
            self._conditional = " ".join(word.text for word in words)

    def launch(self, before: list[Word], arguments: list[Word]) -> Launch:
        for word in before:
            if ASSIGNMENT.match(word.bare):
                self._exported.update(self._assign([word]))
            elif not _WRAPPERS.fullmatch(word.text):
                raise ValueError(
                    f"`{word.text}` decides where and how vLLM runs:"
                    " give the `vllm serve` command alone, and check it there"
                )
        environment = {}
        for name in self._exported & set(self.variables):
            if (value := self.variables[name]) is None:
                raise ValueError(f"only a shell can tell what ${name} is: write its value")
            environment[name] = value
        if not self._folder.is_dir():
            raise ValueError(f"it runs in {self._folder}, which is not a folder here")
        return Launch([word.value() for word in arguments], environment, self._folder)

    def _assign(self, words: list[Word]) -> list[str]:
        pairs = [word.text.partition("=") for word in words]
        for word, (name, assigns, value) in zip(words, pairs, strict=True):
            old = self.variables.get(name[:-1], "") if name.endswith("+") else ""
            if assigns:
                self.variables[name.rstrip("+")] = (
                    None if word.doubt or old is None else old + value
                )
        return [name.rstrip("+") for name, _, _ in pairs]

    @staticmethod
    def _needs_a_shell(program: str, rest: str) -> bool:
        if program in ("source", ".") and rest.endswith("/activate"):
            return False  # The check runs in that environment, if it is to be of any use.
        exports_all = program == "set" and re.search(r"(^| )-\w*a|allexport", rest)
        return bool(_SHELL_ONLY.fullmatch(program) or exports_all or program == "cd")
