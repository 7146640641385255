"""Reads the rows of `--each`: a CSV or JSON Lines file, each of whose rows is one member's arguments."""

import csv
import io
import math
import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from typing import Any

from raygate.cli.jobs.csv_columns import TEXT_MARK, Column
from raygate.cli.json_input import parse_json_object, read_input
from raygate.cli.output import remark
from raygate.domain.errors import Invalid, TooLarge
from raygate.domain.groups.arrays import MOST_MEMBERS, MOST_ROW_BYTES, too_many
from raygate.domain.numbers import NUMBER
from raygate.domain.text_files import decode

Row = dict[str, Any]
_Record = tuple[int, list[str]]
"""A CSV record: the line on which it begins, and its cells."""

_SEPARATORS = ",;\t|"
_SEPARATOR_LINE = re.compile(r"\s*sep=(.)\r?\n")  # Excel's way to declare the separator.
_QUOTED = re.compile(r'"((?:[^"]|"")*+)"')
_COMMENTS = ("#", "//", "/*")
_TOTAL = re.compile(
    r"((grand |sub-? ?)?totals?|totale|totaal|gesamt(summe|ergebnis)?|summe|итого|合计|合計):?( ?\(.*\))?",
    re.IGNORECASE,
)
_MAYBE_TOTAL = ("", "sum", "sum:", "all")  # These label real rows too, so the numbers must add up as well.


def read_rows(name: str) -> list[Row]:
    """Read an array's rows from a CSV or JSON Lines file, or from stdin for `-`."""
    try:
        content = read_input(name, MOST_ROW_BYTES)
    except OSError as error:
        raise Invalid(f"cannot read the rows in {name}: {error.strerror}") from None
    return parse_rows(content, "stdin" if name == "-" else name)


def parse_rows(content: bytes, source: str) -> list[Row]:
    """Parse CSV or JSON Lines into one dict of arguments for each row. `source` names the file in errors."""
    if len(content) > MOST_ROW_BYTES:
        raise TooLarge(f"{source} is larger than 32Mi; store large inputs with `raygate file put`, and name them")
    text = decode(content, source, "CSV UTF-8")
    if re.match(r"\s*\[\s*\{", text):
        raise Invalid(f"{source} is one JSON list; give one object on each line, as `jq -c '.[]'` writes")
    first = next((line for _, line in _lines(text) if not line.lstrip().startswith(_COMMENTS)), "")
    is_json = first.lstrip().startswith("{") or source.lower().endswith((".jsonl", ".ndjson"))
    rows = _json_lines(text, source) if is_json else _table(text, source)
    if not rows:
        raise Invalid(f"{source} has no rows; give a line of column names, and a line for each member")
    return rows


def _lines(text: str) -> Iterator[tuple[int, str]]:
    return ((number, line) for number, line in enumerate(io.StringIO(text, newline=None), 1) if line.strip())


def _json_lines(text: str, source: str) -> list[Row]:
    rows = []
    for number, line in _bounded(_lines(text), source):
        if line.lstrip().startswith(_COMMENTS):
            raise Invalid(f"{source}, line {number}: JSON Lines has no comments; remove the line")
        rows.append(parse_json_object(line.rstrip(), source, number, "; give one whole object on each line"))
    return rows


def _table(text: str, source: str) -> list[Row]:
    text, separator = _with_separator(text)
    records = _records(text, separator, source)
    if (first := next(records, None)) is None:
        return []
    heading_line, headings = first[0], [heading.strip() for heading in first[1]]
    body = _bounded(records, source)
    while not headings[-1]:
        headings.pop()
    _check_records((heading_line, headings), body, source)
    columns: dict[str, dict[int, object]] = {}
    for place, heading in enumerate(headings):
        column = Column(source, heading, {line: cells[place] for line, cells in body if cells[place]}, separator == ";")
        name = column.name
        if not name and not column.cells:
            continue
        if not heading and place == 0:  # As pandas and R write them.
            remark(f"{source}: leaving out the first column as row labels, since it has no name")
            continue
        if not name or name in columns or NUMBER.fullmatch(name):
            what = f"{name[:60]!r} is no name for column {place + 1}" if name else f"column {place + 1} has no name"
            raise Invalid(f"{source}, line {heading_line}: {what}; begin with a line of names, each used once")
        columns[name] = column.values()
    return [{name: values[line] for name, values in columns.items() if line in values} for line, _ in body]


def _check_records(first: _Record, body: list[_Record], source: str) -> None:
    """Raise Invalid for a CSV line that is no row: a comment, a total, repeated headings, or one of another width."""
    heading_line, headings = first
    if headings[0].startswith("# "):
        raise Invalid(f"{source}, line {heading_line}: CSV has no comments; begin with a line of names, without #")

    def refuse_unless_text(line: int, place: int, why: str) -> None:
        if not (heading := headings[min(place, len(headings) - 1)]).endswith(TEXT_MARK):
            keep = f"name the column {heading[:60] or 'label'}{TEXT_MARK}"
            raise Invalid(f"{source}, line {line}: {why}; remove the line, or if it is a row, {keep}")

    for line, cells in body:
        place, label = next((place, cell.strip()) for place, cell in enumerate(cells) if cell.strip())
        if label.startswith("# "):
            refuse_unless_text(line, place, "CSV has no comments")
        if _TOTAL.fullmatch(label):
            refuse_unless_text(line, place, f"{label[:40]!r} seems to begin a row of totals")
        if len(cells) < len(headings) or any(cells[len(headings) :]):
            raise Invalid(
                f"{source}, line {line}: it has {len(cells)} cells, and line {heading_line} names {len(headings)} "
                "columns; the names must come first, and a cell that holds the separator needs quotes"
            )
        if cells[: len(headings)] == headings:
            raise Invalid(f"{source}, line {line}: it repeats the names of line {heading_line}; remove the line")
    if _ends_in_sums([cells[: len(headings)] for _, cells in body]):
        refuse_unless_text(body[-1][0], 0, "it holds the sums of the lines above")


def _ends_in_sums(rows: list[list[str]]) -> bool:
    """Return whether the last row seems to be the sums of the rows above it."""
    if len(rows) < 3 or rows[-1][0].lower() not in _MAYBE_TOTAL or not all(row[0] for row in rows[:-1]):
        return False
    columns = [list(map(float, cells)) for cells in zip(*rows, strict=True) if all(map(NUMBER.fullmatch, cells))]
    return bool(columns) and all(last and math.isclose(sum(above), last) for *above, last in columns)


def _with_separator(text: str) -> tuple[str, str]:
    """Return a CSV's text without any `sep=` line, and its separator: the declared one, or else the likeliest."""
    if declared := _SEPARATOR_LINE.match(text):
        return "\n" * declared[0].count("\n") + text[declared.end() :], declared[1]
    _, names = next(_lines(_QUOTED.sub("x", text[:100_000])), (0, ""))
    return text, max(_SEPARATORS, key=Counter(names).__getitem__)


def _records(text: str, separator: str, source: str) -> Iterator[_Record]:
    """Yield each record that is not blank. Spaces around a cell are kept only inside quotes."""
    csv.field_size_limit(MOST_ROW_BYTES)
    lines, same_lines = io.StringIO(text, newline=None), io.StringIO(text, newline=None)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    line = 1
    try:
        for record in reader:
            # The reader does not say which cells had quotes.
            written = "".join(islice(same_lines, reader.line_num + 1 - line))
            quoted = {cell.replace('""', '"') for cell in _QUOTED.findall(written)}
            if any(cell.strip() for cell in record):
                yield line, [cell if cell in quoted else cell.strip() for cell in record]
            line = reader.line_num + 1
    except csv.Error as error:
        raise Invalid(f"{source}, line {line}: not valid CSV ({error}); check its quotes") from None


def _bounded(lines: Iterator[tuple[int, Any]], source: str) -> list[tuple[int, Any]]:
    if len(found := list(islice(lines, MOST_MEMBERS + 1))) > MOST_MEMBERS:
        raise Invalid(f"{source}: {too_many('more')}")
    return found
