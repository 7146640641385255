"""Parses and checks JSON, so that no value is changed or dropped."""

import json
import math
from collections import Counter
from typing import Any, NoReturn

from raygate.domain.names import check_text
from raygate.domain.numbers import parse_number

_DEEPEST = 20
_MOST_BITS = 14_000  # Python reads no integer of over 4,300 digits.


def parse_json(text: str | bytes) -> Any:
    """Parse JSON as `json.loads` does, but raise ValueError for a repeated key, NaN, or a number that would change."""
    return json.loads(
        text, object_pairs_hook=_object, parse_constant=_refuse, parse_float=parse_number, parse_int=parse_number
    )


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(mapping := dict(pairs)) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {key[:60]!r} appears twice")
    return mapping


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not JSON; write a number or null")


def check_json(value: object, name: str = "") -> None:
    """Raise ValueError if a value would not survive being stored as JSON. The message gives the place under `name`."""
    if found := _find_fault(value, 0):
        place = f"{name}{found[0]}".removeprefix(".")
        raise ValueError(f"{place}: {found[1]}" if place else found[1])


def _find_fault(value: object, depth: int) -> tuple[str, str] | None:
    """Return the path and the description of the first part of a value that cannot be stored, or None."""
    if depth > _DEEPEST:
        return "", f"nested more than {_DEEPEST} levels deep"
    if not isinstance(value, dict | list):
        return ("", fault) if (fault := _scalar_fault(value)) else None
    for key in value if isinstance(value, dict) else ():
        if not isinstance(key, str):
            return "", f"the key {str(key)[:60]} is not text, as JSON's keys are; put it in quotes"
        if not key.isprintable() and (fault := _scalar_fault(key)):
            return "", f"the key {key[:60]!r}: {fault}"
    for step, item in value.items() if isinstance(value, dict) else enumerate(value):
        # Without a call for the commonest items, since a body's many values are checked on the event loop.
        is_plain = (type(item) is int and item.bit_length() < _MOST_BITS) or (type(item) is str and item.isprintable())
        if (depth == _DEEPEST or not is_plain) and (found := _find_fault(item, depth + 1)):
            return (f".{step[:60]}" if isinstance(step, str) else f"[{step}]") + found[0], found[1]
    return None


def _scalar_fault(value: object) -> str | None:
    match value:
        case str():
            try:
                check_text(value)
            except ValueError as error:
                return str(error)
        case float() if not math.isfinite(value):
            return "NaN and Infinity are not JSON"
        case int() if value.bit_length() >= _MOST_BITS:
            return "the integer is too long; give it as text"
        case _ if not isinstance(value, int | float | None):
            return f"a {type(value).__name__} is not JSON; give it as text, a number, a list or a dict"
    return None
