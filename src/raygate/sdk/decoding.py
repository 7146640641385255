"""From the gateway's JSON to the dataclasses of `domain.views`, without the import time of pydantic."""

import dataclasses
from datetime import datetime
from enum import Enum
from types import UnionType
from typing import Any, TypeVar, get_args, get_origin

from raygate.sdk.errors import RaygateError

T = TypeVar("T")


def decode(kind: type[T], data: object) -> T:
    """Keys that a newer gateway has added are ignored."""
    try:
        decoded: T = _convert(kind, data)
    except (TypeError, ValueError, AttributeError) as error:
        raise RaygateError(
            f"the answer is not what this version of Raygate expects ({error}); check the address and the versions"
        ) from None
    return decoded


def _convert(kind: Any, data: Any) -> Any:
    if get_origin(kind) is UnionType:
        return None if data is None else _convert(get_args(kind)[0], data)
    if get_origin(kind) is list:
        return [_convert(get_args(kind)[0], item) for item in data]
    if kind is datetime:
        return datetime.fromisoformat(data)
    if isinstance(kind, type) and issubclass(kind, Enum):
        return kind(data)
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        fields = [field for field in dataclasses.fields(kind) if field.name in data]
        return kind(**{field.name: _convert(field.type, data[field.name]) for field in fields})
    return data
