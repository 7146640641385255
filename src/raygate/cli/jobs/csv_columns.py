"""Gives the cells of a CSV's column one type, or refuses the cell that makes it ambiguous."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from unicodedata import normalize

from raygate.domain.errors import Invalid
from raygate.domain.numbers import NUMBER, may_be_code, may_be_version, parse_number

TEXT_MARK = ":text"
_NUMBER_MARK = ":number"
_BOOLEANS = {"true": True, "false": False}
_LOCAL_NUMBER = re.compile(r"[-+\u2212]?([0-9]+|[0-9]{1,3}([.,'\s][0-9]{3})+)([.,][0-9]+)?([eE][-+]?[0-9]+)?")
_DOTTED_THOUSANDS = re.compile(r"[-+]?[1-9][0-9]{0,2}\.[0-9]{3}")


@dataclass
class Column:
    """One column of a CSV file."""

    source: str
    heading: str
    cells: dict[int, str]
    """The cells that are not empty, by line number."""
    decimal_commas: bool
    """Whether the file may come from a country that writes a thousand as 1.000."""

    @property
    def name(self) -> str:
        """The heading without its :text or :number mark."""
        return re.sub(f"({TEXT_MARK}|{_NUMBER_MARK})$", "", self.heading)

    def values(self) -> dict[int, object]:
        """Return the column's values by line: numbers or booleans if all cells are, and text if none is.

        Raises Invalid for a mixture.
        """
        if self.heading.endswith(TEXT_MARK):
            return dict(self.cells)
        filled = {line: cell.strip() for line, cell in self.cells.items() if cell.strip()}
        cells = filled.values()
        # One stray cell, such as n/a or 0,5, must not turn a whole column into text unnoticed.
        if self.heading.endswith(_NUMBER_MARK) or any(map(NUMBER.fullmatch, cells)) or _all_local(list(cells)):
            return self._numbers(filled)
        if any(cell.lower() in _BOOLEANS for cell in cells):
            why = "is not true or false, in a column that seems to hold booleans; correct it"
            self._refuse_any(filled, lambda cell: cell.lower() not in _BOOLEANS, why)
            return {line: _BOOLEANS[cell.lower()] for line, cell in filled.items()}
        return dict(self.cells)

    def _numbers(self, cells: dict[int, str]) -> dict[int, object]:
        why = "is not a plain number, in a column that seems to hold numbers; write them as 1234.5, or use JSON Lines"
        self._refuse_any(cells, lambda cell: not NUMBER.fullmatch(cell), why)
        if not self.heading.endswith(_NUMBER_MARK):
            self._check_unambiguous(cells)
        numbers: dict[int, object] = {}
        for line, cell in cells.items():
            try:
                numbers[line] = parse_number(cell)
            except ValueError as error:
                raise self._refusal(line, f"{error}; correct it") from None
        return numbers

    def _check_unambiguous(self, cells: dict[int, str]) -> None:
        name, decimals = self.name, [cell for cell in cells.values() if "." in cell]
        keep = f"name the column {name[:60]}{_NUMBER_MARK}"
        padded = len({len(cell.partition(".")[2]) for cell in decimals}) == 1
        self._refuse_any(cells, lambda cell: may_be_version(cell, name, padded), f"may be a version; {keep}")
        self._refuse_any(cells, may_be_code, f"may be a phone number or a hash; {keep}")
        if self.decimal_commas and all(map(_DOTTED_THOUSANDS.fullmatch, decimals)):
            why = f"may mean thousands in a file with semicolons; remove its dot if so, or else {keep}"
            self._refuse_any(cells, lambda cell: "." in cell, why)

    def _refuse_any(self, cells: dict[int, str], is_wrong: Callable[[str], bool], why: str) -> None:
        for line, cell in cells.items():
            if is_wrong(cell):
                raise self._refusal(line, f"{cell[:40]!r} {why}")

    def _refusal(self, line: int, why: str) -> Invalid:
        return Invalid(f"{self.source}, line {line}: {why}; for text, name the column {self.name[:60]}{TEXT_MARK}")


def _all_local(cells: list[str]) -> bool:
    """Return whether all the cells are numbers in some country's spelling, such as 0,5 or 1 000."""
    return bool(cells) and all(_LOCAL_NUMBER.fullmatch(normalize("NFKC", cell)) for cell in cells)
