import csv
import io

import pytest

from raygate.domain.spreadsheets import to_csv


def cells(*row):
    return next(csv.reader(io.StringIO(to_csv([row]), newline="")))


@pytest.mark.parametrize("text", ["=1+1", "+1", "-2+3", "@SUM(A1)", "\t=1", "\r=1", "  =1", "\uff1d1"])
def test_a_formula_stays_text(text):
    assert cells(text) == [f"'{text}"]


def test_other_values_are_unchanged():
    row = ('a,"b"\r\nc', "é", -1.5, 3, None, True, {"a": ["=b"]})
    assert cells(*row) == ['a,"b"\r\nc', "é", "-1.5", "3", "", "true", '{"a": ["=b"]}']
