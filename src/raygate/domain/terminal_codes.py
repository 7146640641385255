"""The escape sequences and control characters in a program's output."""

import re

COLOURS = re.compile(r"\x1b\[([0-9;]{0,100})m")
_ESCAPES = re.compile(
    COLOURS.pattern
    + r"|\x1b\[[0-?]*[ -/]*[@-~]"  # Moves of the cursor, erasing and the like.
    + r"|\x1b\][^\x07\x1b\n]*(?:\x07|\x1b\\)?"  # Titles and links.
    + r"|\x1b[ -/]*[0-~]?"
)
CODES = re.compile(_ESCAPES.pattern + r"|[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]")
"""Matches an escape sequence or a control character, except tabs and line ends. Group 1 has a colour's numbers."""


def plain(text: str) -> str:
    """Remove escape sequences and control characters from text. Tabs and line ends stay."""
    return CODES.sub("", text)


def without_escapes(text: str) -> str:
    """Remove only escape sequences from text. Use it before masking, since a secret may have control characters."""
    return _ESCAPES.sub("", text)
