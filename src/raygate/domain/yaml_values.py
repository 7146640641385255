"""Builds values from YAML's nodes, giving each unquoted value the type that its place calls for.

YAML 1.1 guesses from the text alone, and so turns 010 into 8, 1:30 into 90, 3.10 into 3.1 and NO into false.
"""

import re
from enum import Enum, auto
from typing import Any, NoReturn

import yaml

from raygate.domain.errors import Invalid
from raygate.domain.numbers import NUMBER, may_be_code, may_be_version, parse_number

UNTAGGED = "?"
"""The tag of a value that has neither quotes nor a tag."""

_MOST_NODES = 100_000
_MOST_EXPANDED = 8 * 2**20
_DEEPEST = 50
_TAG = "tag:yaml.org,2002:"
_SCALAR_TAGS = {_TAG + name for name in ("int", "float", "bool", "null")}


class _Place(Enum):
    """The kind of place that a value is in, which decides how unquoted text is read there."""

    SETTING = auto()
    """A setting that a model checks. What is not plainly a number or a boolean stays text, for the model to judge."""
    TEXT = auto()
    """Text as it was typed, or a list or mapping of such."""
    DATA = auto()
    """Free JSON for the user's code. Nothing says which type is meant, so an ambiguous value is refused."""
    NAMES = auto()
    """Settings under keys that the user chose, so a key such as `env` means nothing."""
    FILE_MODE = auto()
    """A file's permissions, which are octal as in Kubernetes."""
    RETENTION = auto()
    """How long data is kept, where 6M read as minutes would delete what was to stay for months."""


_KEYS = {
    _Place.TEXT: """
        after after_any after_failure annotations args command cookies data entrypoint env env_vars files generateName
        group headers id image images jobId key label_selector labels metadata name nodeSelector node_labels parameters
        path pip_version prefix profile python queue stringData subPath uv_version value variables
    """,
    _Place.DATA: "arguments claims each policy_kwargs user_config",
    _Place.NAMES: "backends cohorts flavors price priority_classes profiles projects queues quota resources steps",
    _Place.FILE_MODE: "defaultMode mode",
    _Place.RETENTION: "retention",
}
_PLACES = {key: place for place, keys in _KEYS.items() for key in keys.split()}


def _spellings(**words: bool) -> dict[str, bool]:
    return {spelling: value for word, value in words.items() for spelling in (word, word.title(), word.upper())}


_NULLS = ("", "~", "null", "Null", "NULL")
_BOOLEANS = _spellings(true=True, false=False)
_SWITCHES = _spellings(yes=True, on=True, no=False, off=False)
_THOUSANDS = re.compile(r"[-+]?[1-9][0-9]{0,2}(_[0-9]{3})+(\.[0-9]+)?")
# Each is a number to some readers of YAML and text to others: 010, 2026_01, 0x1f.
_NUMBER_OR_TEXT = re.compile(r"[-+]?([0-9][0-9_]*(\.[0-9_]*)?([eE][-+][0-9]+)?|0x[0-9a-fA-F_]+|0o[0-7]+|0b[01_]+)")
_NOT_FINITE = re.compile(r"[-+]?(\.(inf|Inf|INF|nan|NaN|NAN)|Infinity|NaN)")


class Builder:
    """Builds the documents of one file, and bounds their size with each alias counted as a copy."""

    def __init__(self, source: str) -> None:
        self._source = source
        self._nodes = self._characters = 0

    def build(self, node: yaml.Node, place: _Place = _Place.SETTING, name: str = "", depth: int = 0) -> Any:
        """Convert a YAML node to a Python value, typed as `place` calls for. `name` is the nearest key above it."""
        self._spend(node, depth)
        if isinstance(node, yaml.ScalarNode):
            return self._scalar(node, place, name)
        if node.tag not in (_TAG + "seq", _TAG + "map"):
            self._refuse_tag(node)
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, place, depth + 1)
        return [self.build(item, _place_within(place, "", item), name, depth + 1) for item in node.value]

    def _spend(self, node: yaml.Node, depth: int) -> None:
        """Count a node against the file's limits of values, text and depth, and raise Invalid past any of them."""
        parts = [key for key, _ in node.value] if isinstance(node, yaml.MappingNode) else [node]
        self._nodes += 1
        self._characters += sum(len(part.value) for part in parts if isinstance(part, yaml.ScalarNode))
        if self._nodes > _MOST_NODES:
            raise Invalid(f"{self._source} expands to more than {_MOST_NODES} values")
        if self._characters > _MOST_EXPANDED:
            raise Invalid(f"{self._source} expands to more than 8Mi of text; repeat less of it with aliases")
        if depth > _DEEPEST:
            raise Invalid(f"{self._source} is nested more than {_DEEPEST} levels deep")

    def _mapping(self, node: yaml.MappingNode, place: _Place, depth: int) -> dict[str, Any]:
        merged: dict[str, Any] = {}
        own: dict[str, Any] = {}
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode):
                self._refuse(key, "a key must be text; put a value that begins with { or [ in quotes")
            name = _text(key)
            if (key.tag, name) == (UNTAGGED, "<<"):
                merged |= self._merged(value, place, depth)
                continue
            if name in own:
                self._refuse(key, f"the key {name[:60]!r} appears twice")
            if place is _Place.DATA and node.flow_style and (value.tag, value.value) == (UNTAGGED, ""):
                # As in {rate: 0,5} and {rate:1}.
                self._refuse(key, f"{name[:60]!r} has no value; write `key: value`, and quote text that holds a comma")
            own[name] = self.build(value, _place_within(place, name, value), name, depth)
        return merged | own

    def _merged(self, node: yaml.Node, place: _Place, depth: int) -> dict[str, Any]:
        """Return the keys and values that a `<<` merge key brings in."""
        merged: dict[str, Any] = {}
        for part in reversed(node.value) if isinstance(node, yaml.SequenceNode) else [node]:  # The first one wins.
            if not isinstance(part, yaml.MappingNode):
                self._refuse(part, "<< takes keys with values, or a list of such")
            merged |= self.build(part, place, depth=depth)
        return merged

    def _scalar(self, node: yaml.ScalarNode, place: _Place, name: str) -> object:
        if place is _Place.RETENTION and re.fullmatch(r"[0-9.]{1,9} ?M", node.value):
            self._refuse(node, f"{name[:60]}: {node.value} may mean months or minutes; write it like 180d or 6m")
        if node.tag == _TAG + "str":
            return _text(node)
        if node.tag == UNTAGGED:
            try:
                return _untagged(node.value, place, name)
            except ValueError as error:
                self._refuse(node, f"{name[:60]}: {error}" if name else str(error))
        if node.tag not in _SCALAR_TAGS:
            self._refuse_tag(node)
        try:
            return yaml.SafeLoader("").construct_document(node)
        except (LookupError, ValueError):
            self._refuse(node, "not valid YAML: a value does not fit its tag, such as !!int or !!bool")

    def _refuse_tag(self, node: yaml.Node) -> NoReturn:
        # The tag is not shown, since it may be a password that begins with !.
        self._refuse(node, "not valid YAML here: it reads ! as a tag; remove the tag, or quote the value")

    def _refuse(self, node: yaml.Node, why: str) -> NoReturn:
        raise Invalid(f"{self._source}, line {node.start_mark.line + 1}: {why}") from None


def _place_within(outer: _Place, key: str, node: yaml.Node) -> _Place:
    """Return the kind of place that a child node is in, given its parent's place and its key."""
    if outer is _Place.DATA or (outer in (_Place.TEXT, _Place.RETENTION) and isinstance(node, yaml.ScalarNode)):
        return outer
    if outer is _Place.NAMES:
        return _Place.SETTING
    if key == "args" and isinstance(node, yaml.MappingNode):  # A Serve app's. A container's are a list of words.
        return _Place.DATA
    return _PLACES.get(key, _Place.SETTING)


def _text(node: yaml.ScalarNode) -> str:
    """Return a scalar's text, joining the two escapes with which JSON writes an emoji."""
    return str(node.value).encode("utf-16-le", "surrogatepass").decode("utf-16-le", "surrogatepass")


def _untagged(text: str, place: _Place, name: str) -> object:
    """Convert an unquoted scalar to None, a boolean, a number or text, as its place calls for."""
    if text in _NULLS:
        return None
    if place is _Place.TEXT:
        return text
    if place is _Place.DATA:
        _check_unambiguous(text, name)
    if text in _BOOLEANS or text in _SWITCHES:
        return _BOOLEANS.get(text, _SWITCHES.get(text))
    if place is _Place.FILE_MODE and re.fullmatch(r"0o?[0-7]{1,5}", text):
        return int(text, 8)
    return parse_number(text.replace("_", "")) if _is_number(text) and not may_be_code(text) else text


def _is_number(text: str) -> bool:
    return bool(NUMBER.fullmatch(text) or _THOUSANDS.fullmatch(text))


def _check_unambiguous(text: str, name: str) -> None:
    """Raise ValueError if an unquoted value in free JSON could be meant as more than one type."""
    shown = text[:40]
    if text in _SWITCHES:
        raise ValueError(f'{text} may be a boolean or text; write {str(_SWITCHES[text]).lower()}, or "{text}"')
    if _NOT_FINITE.fullmatch(text):
        raise ValueError(f'{text} is not JSON; write a number, null, or "{text}"')
    if may_be_version(text, name):
        raise ValueError(f'{shown} may be a number or a version; write {float(text)}, or "{shown}"')
    if may_be_code(text) or (_NUMBER_OR_TEXT.fullmatch(text) and not _is_number(text)):
        raise ValueError(f'{shown} may be a number or text; write a plain number such as 12 or 1.5e3, or "{shown}"')
