"""Keeps users' text from acting on a terminal."""

import re
import sys

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Spells out control characters, such as those of an escape sequence in a name."""
    return _CONTROL.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


def note(text: str) -> None:
    """Prints a remark that may hold users' text, apart from a command's output."""
    print(printable(text), file=sys.stderr)
