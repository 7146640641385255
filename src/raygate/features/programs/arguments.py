"""Checks arguments against a program's JSON Schema, at a bounded cost and without fetching anything."""

import functools
import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from jsonschema import Draft202012Validator, SchemaError, ValidationError
from jsonschema.exceptions import best_match
from jsonschema.validators import extend, validator_for
from pydantic_core import SchemaError as PatternError
from pydantic_core import SchemaValidator, core_schema
from referencing import Registry
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT202012

from raygate.domain.errors import Invalid, TooLarge

_LARGEST_SCHEMA = 2**16
_MOST_CHECKS = 200_000


def check_schema(schema: dict[str, Any]) -> None:
    if len(json.dumps(schema)) > _LARGEST_SCHEMA:
        raise TooLarge("the arguments' schema may have 64Ki at most")
    try:
        _dialect(schema).check_schema(schema)
    except SchemaError as error:
        raise Invalid(f"the arguments' schema is wrong at {_path('schema', error)}: {_short(error)}") from None
    resolver = Registry[Any]().resolver_with_root(DRAFT202012.create_resource(schema))
    for key, value in _pairs(_without_dialect(schema)):
        if key == "patternProperties" or (key == "$schema" and isinstance(value, str)):
            raise Invalid(f"the arguments' schema may not use {key} inside it")
        if key == "pattern" and isinstance(value, str):
            _compiled(value)
        if key in ("$ref", "$dynamicRef") and isinstance(value, str):
            try:
                resolver.lookup(value)
            except (Unresolvable, ValueError, TypeError):
                raise Invalid(f"the schema's {key} {value[:200]!r} must point into the schema itself") from None


def check_arguments(schema: dict[str, Any], arguments: dict[str, Any], rows: Sequence[dict[str, Any]] = ()) -> None:
    """Raise if the arguments do not fit the schema. Each of an array's `rows` is checked on top of them."""
    remaining = _MOST_CHECKS

    def counted(check: Callable[..., Any]) -> Callable[..., Any]:
        def run(*parts: Any) -> Any:
            nonlocal remaining
            if (remaining := remaining - 1) < 0:
                raise TooLarge(f"the arguments take over {_MOST_CHECKS} checks; pass large inputs as files")
            return check(*parts)

        return run

    dialect = _dialect(schema)
    checks = dialect.VALIDATORS | {"pattern": _pattern, "uniqueItems": _unique_items}
    validator = extend(dialect, {keyword: counted(check) for keyword, check in checks.items()})  # type: ignore[no-untyped-call]
    checker = validator(_without_dialect(schema), registry=Registry())
    for number, row in enumerate(rows or [{}]):
        remaining, place = _MOST_CHECKS, f"row {number}: " if rows else ""
        try:
            error = best_match(checker.iter_errors(arguments | row))
        except (RecursionError, Unresolvable, ArithmeticError, AttributeError, TypeError):
            raise Invalid(
                f"{place}the program's schema cannot be applied to these arguments; check its $ref keys"
            ) from None
        if error:
            raise Invalid(f"{place}{_path('arguments', error)}: {_short(error)}")


def _dialect(schema: dict[str, Any]) -> Any:
    if not isinstance(schema.get("$schema", ""), str):
        raise Invalid("the arguments' schema must name its draft in $schema as text")
    return validator_for(schema, default=Draft202012Validator)


def _without_dialect(schema: dict[str, Any]) -> dict[str, Any]:
    """Return the schema without $schema, which would make jsonschema go back to its own, unbounded checks."""
    return {key: value for key, value in schema.items() if key != "$schema"}


def _pairs(value: object) -> Iterator[tuple[str, object]]:
    if isinstance(value, dict):
        yield from value.items()
    for item in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from _pairs(item)


@functools.lru_cache(256)
def _compiled(pattern: str) -> SchemaValidator:
    """Compile a pattern with Rust's regex engine, which takes linear time where Python's can take for ever."""
    try:
        return SchemaValidator(core_schema.str_schema(pattern=pattern, regex_engine="rust-regex"))
    except PatternError:
        raise Invalid(f"the pattern {pattern[:100]!r} is too large, looks around or refers back; simplify it") from None


def _pattern(_validator: object, pattern: str, value: object, _schema: object) -> Iterator[ValidationError]:
    if isinstance(value, str) and not _compiled(pattern).isinstance_python(value):
        yield ValidationError(f"{value!r} does not match {pattern!r}")


def _unique_items(_validator: object, unique: bool, value: object, _schema: object) -> Iterator[ValidationError]:
    """Check uniqueItems in linear time. jsonschema's own check compares every pair of objects."""
    if unique and isinstance(value, list) and len({json.dumps(item, sort_keys=True) for item in value}) < len(value):
        yield ValidationError("it has an item twice")


def _path(root: str, error: ValidationError | SchemaError) -> str:
    return root + "".join(f"[{step}]" if isinstance(step, int) else f".{step[:60]}" for step in error.absolute_path)


def _short(error: ValidationError | SchemaError) -> str:
    """Return the error's message with the middle cut out: it begins with the whole value, and ends with the fault."""
    message = error.message
    return message if len(message) <= 300 else f"{message[:100]} ... {message[-200:]}"
