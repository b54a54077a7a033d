"""Splits a script into commands and words as a shell would, but runs nothing."""

import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

ASSIGNMENT = re.compile(r"[A-Za-z_]\w*\+?=")

_VARIABLE = r"""\$(?P<name>[A-Za-z_]\w*)
    | \$\{(?P<braced>[A-Za-z_]\w*)(?:(?P<colon>:?)-(?P<default>[^{}$`'"\\~]*))?\}"""
_OPAQUE = r"(?P<opaque>`[^`]*`|\$\([^()]*\)|\$\{[^{}]*\}|\$[\d@*#?!$-])"
_PIECE = re.compile(
    rf"""(?P<joined>\\\n) | (?P<broken>\\[ \t]+(?:\n|\#)) | \\(?P<escaped>.)
    | '(?P<single>[^']*)' | "(?P<double>(?:[^"\\]|\\.)*)"
    | (?P<redirect>(?:(?<!\S)\d|&)?(?:>>|>&?|<(?![<(])))
    | (?P<end>\n|;|&&|\|\||\|&?|&) | (?P<space>[ \t]+)
    | {_VARIABLE} | {_OPAQUE} | (?P<plain>[^'"\\`()<$]|\$(?=\s))""",
    re.VERBOSE | re.DOTALL,
)
_QUOTED = re.compile(rf"""\\\n | \\(?P<escaped>["\\$`]) | {_VARIABLE} | {_OPAQUE}
    | (?P<rest>\$[({{]|`)""", re.VERBOSE)  # fmt: skip
_EXPANDS = re.compile(r"[*?]|\{.*(,|\.\.).*\}")


@dataclass
class Word:
    text: str = ""
    bare: str = ""  # The part that is in no quotes.
    doubt: str | None = None  # Why only a shell could tell its value.

    def value(self) -> str:
        """Raises `ValueError` if it is in doubt."""
        if self.doubt:
            raise ValueError(self.doubt)
        if _EXPANDS.search(self.bare) and not ASSIGNMENT.match(self.bare):
            raise ValueError(f"a shell would expand {self.text}: put it in single quotes")
        return self.text


class Command(NamedTuple):
    joiner: str  # What ended the one before, such as `&&`.
    words: list[Word]


def commands(script: str, variables: Mapping[str, str | None]) -> Iterator[Command]:
    """Each is read only when asked for, so the caller can change `variables` in between.

    A variable whose value is None was set to something in doubt. Raises `ValueError`.
    """
    joiner = ";"
    words = list[Word]()
    word = None
    redirected = False
    at = 0
    script = f"{script}\n\n"
    while at < len(script):
        if word is None and script[at] == "#":
            at = script.index("\n", at)
        if not (piece := _PIECE.match(script, at)) or piece["broken"]:
            raise ValueError(_why_not(script, at))
        at = piece.end()
        if piece["joined"]:
            continue
        if piece["space"] or piece["end"] or piece["redirect"]:
            words += [word] if word and not redirected else []
            redirected = bool(piece["redirect"]) or (redirected and not word)
            word = None
            if piece["end"] and words:
                yield Command(joiner, words)
                joiner = piece["end"]
                words = []
        elif piece["name"] or piece["braced"]:
            word = _add_variable(piece, variables, word, words)
        else:
            word = _add(piece, variables, word or Word())


def _add(piece: re.Match[str], variables: Mapping[str, str | None], word: Word) -> Word:
    if piece["double"] is not None:
        word.text += _QUOTED.sub(lambda inner: _expand(inner, variables, word), piece["double"])
    elif piece["opaque"]:
        word.text += _expand(piece, variables, word)
    elif piece["plain"] == "~" and (not word.text or ASSIGNMENT.fullmatch(word.bare)):
        ends = piece.string[piece.end()] in "/ \n"
        word.text += os.path.expanduser("~") if ends else "~"
    else:
        word.text += piece["plain"] or piece["escaped"] or piece["single"]
        word.bare += piece["plain"] or ""
    return word


def _add_variable(
    piece: re.Match[str], variables: Mapping[str, str | None], word: Word | None, words: list[Word]
) -> Word | None:
    """Outside quotes and assignments, the spaces in a value separate words."""
    current = word or Word()
    value = _expand(piece, variables, current)
    if ASSIGNMENT.match(current.bare):
        current.text += value
        return current
    for number, part in enumerate(re.split(r"[ \t\n]+", value)):
        if number:
            words += [current] if current.text or current is word else []
            current = Word()
        current.text += part
    return current if current.text or current is word else None


def _expand(piece: re.Match[str], variables: Mapping[str, str | None], word: Word) -> str:
    if not (name := piece["name"] or piece["braced"]):
        if piece[0].startswith("\\"):
            return piece["escaped"] or ""
        word.doubt = f"only a shell can tell what {piece[0]} is: write its value"
        return piece[0]
    value = variables.get(name, "")
    if piece["default"] is not None and (name not in variables or (piece["colon"] and value == "")):
        return piece["default"]
    if name not in variables:
        word.doubt = f"${name} is not set here: export it, or write its value"
    elif value is None:
        word.doubt = f"only a shell can tell what ${name} is: write its value"
    return piece[0] if value is None or name not in variables else value


def _why_not(script: str, at: int) -> str:
    line = script.count("\n", 0, at) + 1
    if script[at] in "'\"":
        return f"the quote in line {line} is never closed"
    if script[at] == "\\":
        return f"the \\ in line {line} does not continue it, as more follows: end the line there"
    return f"only a shell can read {script[at:].splitlines()[0][:40]!r} in line {line}"
