"""Shortens Ray's errors, which run to many lines, for the engine's log."""


def last_lines(error: BaseException, count: int) -> str:
    """The end of an error's text, where Ray gives the cause, as one line."""
    lines = str(error).strip().splitlines()
    return " ".join(line.strip() for line in lines[-count:])
