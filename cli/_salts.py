"""Reads a salt without putting it on a command line, where other users could see it."""

import sys

import typer

_LONGEST_SALT = 1 << 16


def read_salt() -> str:
    if sys.stdin.isatty():
        return str(typer.prompt("Salt", hide_input=True, err=True))
    raw = sys.stdin.buffer.read(_LONGEST_SALT + 1)
    if len(raw) > _LONGEST_SALT:
        raise ValueError(f"standard input has over {_LONGEST_SALT:,} bytes: give one salt")
    try:
        salt = raw.decode("utf-8-sig").strip("\r\n")
    except UnicodeDecodeError:
        raise ValueError("standard input is not UTF-8 text") from None
    if "\n" in salt or "\r" in salt or "\0" in salt:
        raise ValueError("standard input must be one line of UTF-8 text, with one salt")
    return salt
