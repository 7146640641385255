"""Parses JSON without changing or dropping a value."""

import json
from collections import Counter
from typing import Any, NoReturn

from raygate.domain.numbers import parse_number


def parse_json(text: str | bytes) -> Any:
    """Parse as `json.loads` does, but raise ValueError for a repeated key, NaN, or a number that would change."""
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
