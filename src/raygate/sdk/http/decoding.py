"""Decodes the gateway's JSON into the domain's view dataclasses, without the import time of pydantic."""

import dataclasses
from datetime import datetime
from enum import Enum
from types import UnionType
from typing import Any, TypeVar, get_args, get_origin

from raygate.sdk.errors import RaygateError

T = TypeVar("T")


class UnknownValue(str):
    """A state, cause, role or mode from a newer gateway. It reads like a member of the enum, and equals none."""

    ended = False

    @property
    def value(self) -> str:
        return str(self)

    @property
    def name(self) -> str:
        return self.upper()


def decode(kind: type[T], data: object) -> T:
    """Build `kind` from JSON. An unknown field becomes an attribute, and an unknown enum value stays text."""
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
        is_new = isinstance(data, str) and all(member.value != data for member in kind)
        return UnknownValue(data) if is_new else kind(data)
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        fields = [field for field in dataclasses.fields(kind) if field.name in data]
        view = kind(**{field.name: _convert(field.type, data[field.name]) for field in fields})
        vars(view).update({name: value for name, value in data.items() if not hasattr(view, name)})
        return view
    return data
