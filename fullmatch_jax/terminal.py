"""Keeps users' text from acting on a terminal."""

import re

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Spells out control characters, such as those of an escape sequence in a name."""
    return _CONTROL.sub(lambda match: f"\\x{ord(match[0]):02x}", text)
