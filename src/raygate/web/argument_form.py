"""A program's arguments as a form: a field for each property of its schema, or else one JSON object."""

import json
from dataclasses import dataclass
from typing import Any, Literal

from raygate.domain.errors import Invalid

WHOLE = "arguments"


@dataclass(frozen=True, kw_only=True)
class Field:
    name: str
    kind: Literal["text", "number", "choice", "json"]
    """Every kind but text holds JSON."""
    description: str
    required: bool
    choices: dict[str, str]
    """Labels by value."""

    @property
    def key(self) -> str:
        return f"argument.{self.name}"


def fields_of(schema: dict[str, Any] | None) -> list[Field]:
    required = (schema or {}).get("required")
    return [
        _field(name, rules if isinstance(rules, dict) else {}, isinstance(required, list) and name in required)
        for name, rules in _properties(schema).items()
    ]


def defaults_of(schema: dict[str, Any] | None) -> dict[str, Any]:
    described = {name: rules for name, rules in _properties(schema).items() if isinstance(rules, dict)}
    return {name: rules["default"] for name, rules in described.items() if rules.get("default") is not None}


def filled(fields: list[Field], arguments: dict[str, Any]) -> dict[str, str] | None:
    """What the fields hold for these arguments, or None if they cannot hold them exactly."""
    form = {
        field.key: str(arguments[field.name]) if field.kind == "text" else _as_json(arguments[field.name])
        for field in fields
        if field.name in arguments
    }
    one_line_each = not any("\n" in text or "\r" in text for text in form.values())
    return form if fields and one_line_each and read(fields, form) == arguments else None


def read(fields: list[Field], form: dict[str, str]) -> object:
    """An empty field is left out. The program's schema judges the rest."""
    if WHOLE in form:
        return _parsed(WHOLE, form[WHOLE].strip() or "{}")
    return {
        field.name: text if field.kind == "text" else _parsed(field.name, text)
        for field in fields
        if (text := form.get(field.key, "")).strip()
    }


def _properties(schema: dict[str, Any] | None) -> dict[str, Any]:
    return dict((schema or {}).get("properties", {}))


def _field(name: str, rules: dict[str, Any], required: bool) -> Field:
    declared = rules.get("type")
    choices = rules.get("enum") or ([True, False] if declared == "boolean" else [])
    is_number = declared in ("integer", "number")
    return Field(
        name=name,
        kind="choice" if choices else "text" if declared == "string" else "number" if is_number else "json",
        description=str(rules.get("description", "")),
        required=required,
        choices={_as_json(choice): choice if isinstance(choice, str) else _as_json(choice) for choice in choices},
    )


def _as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _parsed(name: str, text: str) -> object:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise Invalid(f'{name} must be JSON, such as 0.5, [1, 2] or {{"a": "b"}}: {error}') from None
