"""Reads one plain command: words, quotes and continued lines, with nothing for a shell to do."""

import io
import reprlib
import shlex
from pathlib import PurePath

from .._dry_run.messages import Program
from .launch import Launch, NeedsShellError

_OPERATORS = ";&|<>()*?{}~"  # A shell acts on these outside quotes.
_EXPANSIONS = "$`"  # A shell acts on these inside double quotes too.
# shlex would keep the newline of a continued line. No argument can have this character.
_CONTINUATION = "\0"
_PROMPT = "$ "
_PROGRAMS = {
    ("vllm", "serve"): Program.SERVE,
    ("python", "-m", "vllm.entrypoints.cli.main", "serve"): Program.SERVE,
    ("python", "-m", "vllm.entrypoints.openai.api_server"): Program.API_SERVER,
}


def read_command(text: str) -> Launch:
    """Read a server's command, or the flags of `vllm serve` alone. Raises `ValueError`."""
    words = split_words(text.removeprefix(_PROMPT))
    variables = {}
    while words and _is_assignment(words[0]):
        name, _, value = words.pop(0).partition("=")
        variables[name] = value
    if not words:
        raise ValueError("there is no command here")
    if words[0].startswith("-"):
        return Launch(Program.SERVE, words, variables)
    words[0] = PurePath(words[0]).name
    if words[0].startswith("python"):
        words[0] = "python"
    for start, program in _PROGRAMS.items():
        if tuple(words[: len(start)]) == start:
            return Launch(program, words[len(start) :], variables)
    raise NeedsShellError(
        f"this starts with {reprlib.repr(words[0])}, so it is not JSON, YAML or a plain"
        " `vllm serve` command"
    )


def split_words(text: str) -> list[str]:
    """Split the one command in `text`, which may be followed by comments. Raises `ValueError`."""
    text = text.replace("\\\n", f"\\{_CONTINUATION}")
    stream = io.StringIO(text)
    lexer = _lexer(stream)
    words = []
    while not _ends_here(text, stream.tell()):
        start = stream.tell()
        try:
            word = lexer.get_token() or ""
        except ValueError as error:
            raise NeedsShellError(f"this is not one plain command ({error})") from None
        typed = text[start : stream.tell()].lstrip()
        if typed.startswith("\\ "):
            raise ValueError("a backslash with a space after it does not continue the line")
        typed = typed.removesuffix(" ").rstrip("\t\n")
        if typed != f"\\{_CONTINUATION}":
            words.append(_plain_word(typed, word))
    for line in text[stream.tell() :].splitlines():
        if not is_comment_or_blank(line):
            raise NeedsShellError(f"this is a script, with a second command at {_shown(line)}")
    return words


def is_comment_or_blank(line: str) -> bool:
    return not line.strip() or line.lstrip().startswith("#")


def _lexer(source: io.StringIO | str, operators: str = "") -> shlex.shlex:
    lexer = shlex.shlex(source, posix=True, punctuation_chars=operators)
    lexer.whitespace_split = True
    lexer.commenters = ""  # Unlike a shell, shlex would start a comment in the middle of a word.
    return lexer


def _ends_here(text: str, position: int) -> bool:
    """Whether the command is over. The lexer has read one character past its last word."""
    if text[:position].endswith("\n"):
        return True
    rest_of_line = text[position:].partition("\n")[0]
    return is_comment_or_blank(rest_of_line)


def _plain_word(typed: str, word: str) -> str:
    """Return `word` as a shell would pass it on, unless a shell would do more than unquote it."""
    if typed == f"'{word}'":
        return word.replace(_CONTINUATION, "\n")
    has_operator = list(_lexer(typed, _OPERATORS)) != [word] or not typed.strip(_OPERATORS)
    has_expansion = any(mark in word for mark in _EXPANSIONS)
    continues_in_quotes = f"\\{_CONTINUATION}" in word
    if has_operator or has_expansion or continues_in_quotes:
        raise NeedsShellError(f"only a shell can tell what {_shown(typed)} means")
    return word.replace(_CONTINUATION, "")


def _is_assignment(word: str) -> bool:
    name, equals, _ = word.partition("=")
    return bool(equals) and name.isidentifier()


def _shown(text: str) -> str:
    return reprlib.repr(text.replace(_CONTINUATION, "\n").strip())
