"""Prints users' text as text: a file's name can hold escape sequences."""

import sys


def printable(text: object) -> str:
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(text))


def say(text: object) -> None:
    """One line on standard error."""
    print(printable(text), file=sys.stderr)
