"""A JSON object that a flag gives inline, in a file, or on stdin."""

import json
import math
import sys
from collections import Counter
from pathlib import Path
from typing import Any, NoReturn

from raygate.domain.errors import Invalid, TooLarge

_MOST_BYTES = 16 * 2**20
_QUOTING = "; put the whole object in single quotes, and its keys in double quotes"


def read_json_object(value: str, flag: str) -> dict[str, Any]:
    inline = value.lstrip().startswith(("{", "["))
    if inline:
        return parse_json_object(value, flag, hint=_QUOTING)
    return parse_json_object(_read(value, flag), flag if value == "-" else value)


def parse_json_object(text: str | bytes, name: str, line: int | None = None, hint: str = "") -> dict[str, Any]:
    """`name` is the flag or the file, and `line` is given if the text is one line of that file."""
    source = f"{name}, line {line}" if line else name
    try:
        parsed = json.loads(text, object_pairs_hook=_object, parse_constant=_refuse, parse_float=_finite)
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


def _read(name: str, flag: str) -> bytes:
    try:
        with sys.stdin.buffer if name == "-" else Path(name).open("rb") as file:
            content = file.read(_MOST_BYTES + 1)
    except FileNotFoundError:
        raise Invalid(
            f"""{flag} takes JSON, such as '{{"size": 3}}', or a file; there is no {name[:100]!r}"""
        ) from None
    if len(content) > _MOST_BYTES:
        raise TooLarge(f"{flag} is larger than 16Mi; store large inputs with `raygate file put`")
    return content


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(mapping := dict(pairs)) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {key[:60]!r} appears twice")
    return mapping


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"the number {text[:40]} is too large")
    return number


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not JSON; write a number or null")
