"""Compares two sets of named values, and two versions of a file."""

import difflib
import json
import re
import time
from collections.abc import Iterator, Mapping
from typing import Any

from raygate.domain.jobs.inspecting_views import Change

MOST_LINES = 20_000
_LONGEST_VALUE = 2000
_CONTEXT = 3


class NoLines(Exception):
    """Two files differ, but not in a way that lines can show. The message says why."""


def changes(section: str, before: Mapping[str, Any], after: Mapping[str, Any]) -> list[Change]:
    """Return a Change for each name whose value differs between two mappings.

    Nested mappings are compared key by key, under names with dots.
    """
    old, new = dict(_flattened(before)), dict(_flattened(after))
    return [
        Change(section=section, name=name, before=_shown(old, name), after=_shown(new, name))
        for name in old | new
        if name not in old or name not in new or json.dumps(old[name]) != json.dumps(new[name])
    ]


def versions(packages: list[str]) -> dict[str, str]:
    """Return each package's version by name, from lines such as `numpy==2.4.6` and `tool @ git+https://...`."""
    parts = (re.split("==| @ ", line, maxsplit=1) for line in packages)
    return {part[0]: part[-1] for part in parts}


def hunks(before: bytes, after: bytes, deadline: float) -> list[str]:
    """Return the lines of a unified diff of two files, without its header.

    Raise NoLines if no useful diff can be made, or once `time.monotonic` has passed the deadline.
    """
    if b"\0" in before or b"\0" in after:
        raise NoLines("it is not text")
    old, new = _lines(before), _lines(after)
    if old == new and before != after:
        raise NoLines("only its line endings or its byte order mark differ")
    if max(len(old), len(new)) > MOST_LINES:
        raise NoLines(f"it has more than {MOST_LINES:,} lines")
    found = []
    for group in _Matcher(old, new, deadline).get_grouped_opcodes(_CONTEXT):
        (_, old_start, _, new_start, _), (_, _, old_end, _, new_end) = group[0], group[-1]
        found.append(f"@@ -{_span(old_start, old_end)} +{_span(new_start, new_end)} @@")
        for tag, old_from, old_to, new_from, new_to in group:
            found += [(" " if tag == "equal" else "-") + line for line in old[old_from:old_to]]
            found += [] if tag == "equal" else ["+" + line for line in new[new_from:new_to]]
    return found


class _Matcher(difflib.SequenceMatcher[str]):
    """A SequenceMatcher that gives up at a deadline, since matching takes cubic time on some files."""

    def __init__(self, old: list[str], new: list[str], deadline: float) -> None:
        super().__init__(None, old, new)
        self._deadline = deadline

    def find_longest_match(
        self, alo: int = 0, ahi: int | None = None, blo: int = 0, bhi: int | None = None
    ) -> difflib.Match:
        if time.monotonic() > self._deadline:
            raise NoLines("comparing the files took too long")
        return super().find_longest_match(alo, ahi, blo, bhi)


def _lines(content: bytes) -> list[str]:
    return [line.decode(errors="backslashreplace") for line in content.removeprefix(b"\xef\xbb\xbf").splitlines()]


def _span(start: int, end: int) -> str:
    return f"{start + (end > start)},{end - start}"


def _flattened(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in values.items():
        if isinstance(value, dict) and value:
            yield from _flattened(value, f"{prefix}{name}.")
        else:
            yield _encodable(prefix + name), value


def _shown(values: Mapping[str, Any], name: str) -> str | None:
    """Return the value of `name` as shortened text, or None if it is absent."""
    if name not in values:
        return None
    value = values[name]
    text = _encodable(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))
    return text if len(text) <= _LONGEST_VALUE else f"{text[:_LONGEST_VALUE]}..."


def _encodable(text: str) -> str:
    """Escape what UTF-8 cannot encode, since a job's JSON may contain half of a surrogate pair."""
    return text.encode(errors="backslashreplace").decode()
