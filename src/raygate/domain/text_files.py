"""Turns a user's file into text."""

import json

from raygate.domain.errors import Invalid


def decode(content: bytes, source: str, save_as: str = "UTF-8") -> str:
    """Decode a file that is UTF-8, or the UTF-16 that Excel and PowerShell write. `source` names it in errors."""
    try:
        text = content.decode(json.detect_encoding(content))
    except UnicodeError:
        text = "\0"
    if "\0" in text:
        raise Invalid(f"{source} is not UTF-8 text; save it as {save_as}")
    return text
