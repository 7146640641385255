"""Reads the JSON object that a flag gives inline, in a file, or on stdin."""

import json
import sys
from pathlib import Path
from typing import Any

from raygate.domain.errors import Invalid, TooLarge
from raygate.domain.json_values import parse_json

_MOST_BYTES = 16 * 2**20
_QUOTING = "; put the whole object in single quotes, and its keys in double quotes"


def read_json_object(value: str, flag: str) -> dict[str, Any]:
    """Return the JSON object in a flag's value, in the file that the value names, or on stdin for `-`."""
    inline = value.lstrip().startswith(("{", "["))
    if inline:
        return parse_json_object(value, flag, hint=_QUOTING)
    return parse_json_object(_read(value, flag), flag if value == "-" else value)


def parse_json_object(text: str | bytes, name: str, line: int | None = None, hint: str = "") -> dict[str, Any]:
    """Parse text as a JSON object, and raise Invalid with the place of any mistake.

    `name` is the flag or the file, for the message. `line` is given if the text is one line of that file.
    """
    source = f"{name}, line {line}" if line else name
    try:
        parsed = parse_json(text)
    except json.JSONDecodeError as error:
        place = f"line {line or error.lineno}, column {error.colno}"
        raise Invalid(f"{name}, {place}: not valid JSON: {error.msg}{hint}") from None
    except UnicodeError:
        raise Invalid(f"{source} is not UTF-8 text; save it as UTF-8") from None
    except RecursionError:
        raise Invalid(f"{source} is nested too deeply") from None
    except ValueError as error:
        raise Invalid(f"{source}: {error}") from None
    if not isinstance(parsed, dict):
        raise Invalid(f'{source} must be a JSON object, such as {{"size": 3}}')
    return parsed


def read_input(name: str, most: int) -> bytes:
    """Read a file, or stdin for `-`, stopping one byte past `most`."""
    if name == "-":
        return sys.stdin.buffer.read(most + 1)
    with Path(name).open("rb") as file:
        return file.read(most + 1)


def _read(name: str, flag: str) -> bytes:
    try:
        content = read_input(name, _MOST_BYTES)
    except FileNotFoundError:
        raise Invalid(
            f"""{flag} takes JSON, such as '{{"size": 3}}', or a file; there is no {name[:100]!r}"""
        ) from None
    if len(content) > _MOST_BYTES:
        raise TooLarge(f"{flag} is larger than 16Mi; store large inputs with `raygate file put`")
    return content
