"""A program's arguments as a form: a field for each property of its schema, or else one JSON object."""

import json
import math
import re
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, Literal

from raygate.domain.errors import Invalid
from raygate.domain.json_values import parse_json
from raygate.domain.numbers import parse_number

WHOLE = "arguments"
_NUMBER = re.compile(r"[+-]?([0-9]{1,100}\.?[0-9]{0,100}|\.[0-9]{1,100})([eE][+-]?[0-9]{1,3})?")
_KINDS: dict[str, "Kind"] = {"string": "text", "integer": "integer", "number": "number"}
_DEEPEST = 10

Kind = Literal["text", "integer", "number", "choice", "json"]


@dataclass(frozen=True, kw_only=True)
class Field:
    name: str
    kind: Kind
    """A choice holds JSON too."""
    description: str
    required: bool
    nullable: bool
    default: Any
    null_by_default: bool
    choices: dict[str, str]
    """Labels by value."""

    @property
    def key(self) -> str:
        return f"argument.{self.name}"

    @property
    def when_empty(self) -> dict[str, Any]:
        """The argument that an empty field gives. Leaving it out would bring back a default that was cleared."""
        if self.required or self.default is not None:
            if self.kind == "text" and (self.default is not None or not self.nullable):
                return {self.name: ""}
            if self.nullable:
                return {self.name: None}
        return {}


def fields_of(schema: dict[str, Any] | None) -> list[Field]:
    whole = _resolved(schema, schema or {})
    required = whole["required"] if isinstance(whole.get("required"), list) else []
    properties = whole.get("properties", {})
    return [_field(name, _resolved(rules, schema or {}), name in required) for name, rules in properties.items()]


def defaults_of(fields: list[Field]) -> dict[str, Any]:
    return {field.name: field.default for field in fields if field.default is not None}


def filled(fields: list[Field], arguments: dict[str, Any]) -> dict[str, str] | None:
    """Return the form's values for these arguments and the defaults, or None if its fields cannot show them exactly."""
    wanted = defaults_of(fields) | arguments
    form = {field.key: _as_typed(field, wanted[field.name]) for field in fields if field.name in wanted}
    # Leaving out such an argument is the same as a null.
    unset = {field.name: None for field in fields if field.null_by_default and not field.when_empty}
    try:
        read_back = _read_fields(fields, form)
    except Invalid:
        return None
    # As JSON, because 1, 1.0 and True are equal in Python.
    is_exact = json.dumps(unset | read_back, sort_keys=True) == json.dumps(unset | wanted, sort_keys=True)
    return form if fields and is_exact else None


def read(fields: list[Field], form: dict[str, str]) -> object:
    """Return the arguments in a submitted form. They are not yet checked against the program's schema."""
    return _parsed(WHOLE, form[WHOLE].strip() or "{}") if WHOLE in form else _read_fields(fields, form)


def _read_fields(fields: list[Field], form: dict[str, str]) -> dict[str, Any]:
    arguments: dict[str, Any] = {}
    for field in fields:
        if (text := form.get(field.key)) is None:
            continue
        if field.kind == "text":
            # A browser sends every line break as CR LF.
            arguments |= {field.name: re.sub(r"\r\n?", "\n", text)} if text else field.when_empty
        elif text := text.strip():
            is_number = field.kind in ("integer", "number")
            arguments[field.name] = _number(field, text) if is_number else _parsed(field.name, text)
        else:
            arguments |= field.when_empty
    return arguments


def _resolved(rules: object, schema: dict[str, Any], depth: int = 0) -> dict[str, Any]:
    """Return a property's rules with references followed, and Pydantic's "this or null" folded into one."""
    if not isinstance(rules, dict) or depth > _DEEPEST:
        return {}
    inner: object = None
    options = rules.get("anyOf") or rules.get("oneOf") or rules.get("allOf")
    if isinstance(reference := rules.get("$ref"), str) and reference.startswith("#/"):
        inner = schema
        for step in reference.split("/")[1:]:
            inner = inner.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(inner, dict) else None
    elif isinstance(options, list) and len(others := [each for each in options if each != {"type": "null"}]) == 1:
        inner, rules = others[0], rules | ({"nullable": True} if len(options) > 1 else {})
    return _resolved(inner, schema, depth + 1) | rules


def _field(name: str, rules: dict[str, Any], required: bool) -> Field:
    declared = rules.get("type")
    types = [each for each in (declared if isinstance(declared, list) else [declared]) if isinstance(each, str)]
    only = others[0] if len(others := [each for each in types if each != "null"]) == 1 else ""
    listed = [rules["const"]] if "const" in rules else rules.get("enum")
    choices = listed if isinstance(listed, list) else [True, False] if only == "boolean" else []
    return Field(
        name=name,
        kind="choice" if choices else _KINDS.get(only, "json"),
        description=str(rules.get("description", "")),
        required=required,
        nullable=bool(rules.get("nullable")) or "null" in types,
        default=rules.get("default"),
        null_by_default="default" in rules and rules["default"] is None,
        choices={_as_json(choice): choice if isinstance(choice, str) else _as_json(choice) for choice in choices},
    )


def _as_typed(field: Field, value: object) -> str:
    """Return a value as its field shows it, or "" if the field cannot show it."""
    if field.kind == "text":
        return value if isinstance(value, str) else ""
    text = _as_json(value)
    is_hidden = (field.kind == "choice" and text not in field.choices) or (value is None and field.nullable)
    return "" if is_hidden else text


def _as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _number(field: Field, text: str) -> float:
    if not _NUMBER.fullmatch(text) or not math.isfinite(float(text)):
        raise Invalid(f"{field.name} must be a number, such as 12, 0.5 or 1e3")
    exact = Decimal(text)
    is_whole = exact == int(exact) and (field.kind == "integer" or text.lstrip("+-").isdecimal())
    if not is_whole and field.kind == "integer":
        raise Invalid(f"{field.name} must be a whole number")  # As a float it might round to one.
    try:
        return int(exact) if is_whole else parse_number(text)
    except ValueError as error:
        raise Invalid(f"{field.name}: {error}") from None


def _parsed(name: str, text: str) -> object:
    try:
        return parse_json(text)
    except (ValueError, RecursionError) as error:
        raise Invalid(f'{name} must be JSON, such as 0.5, [1, 2] or {{"a": "b"}}: {error}') from None
