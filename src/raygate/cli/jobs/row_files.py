"""The rows of `--each`: a CSV or JSON Lines file, each of whose rows is one member's arguments."""

import csv
import io
import json
import math
import re
import sys
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any
from unicodedata import normalize

from raygate.cli.json_input import parse_json_object
from raygate.domain.errors import Invalid, TooLarge
from raygate.domain.workflows.arrays import MOST_MEMBERS, MOST_ROW_BYTES, too_many

Row = dict[str, Any]

_SEPARATORS = ",;\t|"
_SEPARATOR_LINE = re.compile(r"\s*sep=(.)\r?\n")  # Excel's.
# No leading zero, since 007 may be a code.
_NUMBER = re.compile(r"[-+]?((0|[1-9][0-9]*)(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?")
_LOCAL_NUMBER = re.compile(r"[-+\u2212]?([0-9]+|[0-9]{1,3}([.,'\s][0-9]{3})+)([.,][0-9]+)?([eE][-+]?[0-9]+)?")
_LONGEST_NUMBER = 100
_TEXT_MARK = ":text"


def read_rows(name: str) -> list[Row]:
    """Read a file, or stdin for `-`."""
    try:
        with sys.stdin.buffer if name == "-" else Path(name).open("rb") as file:
            content = file.read(MOST_ROW_BYTES + 1)
    except OSError as error:
        raise Invalid(f"cannot read the rows in {name}: {error.strerror}") from None
    return parse_rows(content, "stdin" if name == "-" else name)


def parse_rows(content: bytes, source: str) -> list[Row]:
    if len(content) > MOST_ROW_BYTES:
        raise TooLarge(f"{source} is larger than 32Mi; store large inputs with `raygate file put`, and name them")
    try:
        text = content.decode("utf-8-sig")
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise Invalid(f"{source} is not UTF-8 text; save it as CSV UTF-8")
    if re.match(r"\s*\[\s*\{", text):
        raise Invalid(f"{source} is one JSON list; give one object on each line, as `jq -c '.[]'` writes")
    rows = _json_lines(text, source) if text.lstrip().startswith("{") else _table(text, source)
    if not rows:
        raise Invalid(f"{source} has no rows; give a line of column names, and a line for each member")
    return rows


def _json_lines(text: str, source: str) -> list[Row]:
    lines = ((number, line) for number, line in enumerate(io.StringIO(text, newline=None), 1) if line.strip())
    return [parse_json_object(line.rstrip(), source, number) for number, line in _bounded(lines, source)]


def _table(text: str, source: str) -> list[Row]:
    records = _records(text, source)
    if (first := next(records, None)) is None:
        return []
    heading_line, headings = first
    body = _bounded(records, source)
    while not headings[-1]:
        headings.pop()
    for line, cells in body:
        if len(cells) < len(headings) or any(cells[len(headings) :]):
            raise Invalid(
                f"{source}, line {line}: it has {len(cells)} cells, and line {heading_line} names {len(headings)} "
                "columns; the names must come first, and a cell that holds the separator needs quotes"
            )
    columns = {}
    for place, heading in enumerate(headings):
        column = [(line, cells[place]) for line, cells in body]
        name = heading.removesuffix(_TEXT_MARK)
        if not name and not any(cell for _, cell in column):
            continue
        if not name or name in columns or _NUMBER.fullmatch(name):
            what = f"{name[:60]!r} is no name for column {place + 1}" if name else f"column {place + 1} has no name"
            raise Invalid(f"{source}, line {heading_line}: {what}; begin with a line of names, each used once")
        columns[name] = [cell or None for _, cell in column] if name != heading else _typed(column, name, source)
    rows = zip(*columns.values(), strict=True)
    return [{name: value for name, value in zip(columns, row, strict=True) if value is not None} for row in rows]


def _records(text: str, source: str) -> Iterator[tuple[int, list[str]]]:
    """Yield each record that is not blank, with the line on which it begins."""
    if declared := _SEPARATOR_LINE.match(text):
        text, separator = "\n" * declared[0].count("\n") + text[declared.end() :], declared[1]
    else:
        names = re.search(r"[^\r\n]*", re.sub(r'"[^"]*"', "x", text[:100_000]).lstrip())
        separator = max(_SEPARATORS, key=Counter(names[0] if names else "").__getitem__)
    csv.field_size_limit(MOST_ROW_BYTES)
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=separator, skipinitialspace=True, strict=True)
    line = 1
    try:
        for record in reader:
            if any(cells := [cell.strip() for cell in record]):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise Invalid(f"{source}, line {line}: not valid CSV ({error}); check its quotes") from None


def _bounded(lines: Iterator[tuple[int, Any]], source: str) -> list[tuple[int, Any]]:
    if len(found := list(islice(lines, MOST_MEMBERS + 1))) > MOST_MEMBERS:
        raise Invalid(f"{source}: {too_many('more')}")
    return found


def _typed(column: list[tuple[int, str]], name: str, source: str) -> list[object]:
    """Return numbers or booleans if all the cells are, and text if none is a number. An empty cell gives None."""
    filled = [cell for _, cell in column if cell]
    if all(map(_is_number, filled)):
        return [(int(cell) if cell.lstrip("+-").isdecimal() else float(cell)) if cell else None for _, cell in column]
    if all(cell.lower() in ("true", "false") for cell in filled):
        return [json.loads(cell.lower() or "null") for _, cell in column]
    # One stray cell, such as n/a or 0,5, must not turn a column of numbers into text unnoticed.
    if any(map(_is_number, filled)) or all(_LOCAL_NUMBER.fullmatch(normalize("NFKC", cell)) for cell in filled):
        line, cell = next((line, cell) for line, cell in column if cell and not _is_number(cell))
        raise Invalid(
            f"{source}, line {line}: {cell[:40]!r} is not a plain number, in a column that seems to hold numbers; "
            f"write them as 1234.5, or name the column {name}{_TEXT_MARK}, or use JSON Lines"
        )
    return [cell or None for _, cell in column]


def _is_number(cell: str) -> bool:
    return len(cell) <= _LONGEST_NUMBER and bool(_NUMBER.fullmatch(cell)) and math.isfinite(float(cell))
