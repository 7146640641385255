import json

import pytest

from raygate.cli.jobs.row_files import parse_rows
from raygate.domain.errors import Invalid

CLEAN = "name,rate,layers,warm\nsmall,0.1,2,true\nlärge,1e-3,12,false\n"
ROWS = [
    {"name": "small", "rate": 0.1, "layers": 2, "warm": True},
    {"name": "lärge", "rate": 0.001, "layers": 12, "warm": False},
]
LINES = "".join(json.dumps(row) + "\n" for row in ROWS)


def rows(text):
    """As JSON, in which 2, 2.0 and true differ."""
    return json.dumps(parse_rows(text.encode(), "rows.csv"))


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.rstrip(),
        "\ufeff" + CLEAN,
        *(CLEAN.replace(",", separator) for separator in (";", "\t", "|", ", ", " ; ")),
        *(CLEAN.replace("\n", end) for end in ("\r\n", "\r", "\n\n", ",,\n", "\n,,,\n", "\n  \n")),
        "\n\n" + CLEAN.replace(",", ";"),
        "sep=;\r\n" + CLEAN.replace(",", ";"),
        "".join(f",{line}\n" for line in CLEAN.splitlines()),
        "".join('"' + line.replace(",", '","') + '"\n' for line in CLEAN.splitlines()),
        CLEAN.replace("true", "TRUE").replace("e-3", "E-03"),
        LINES,
        "\ufeff\r\n" + LINES.replace("\n", "\r\n\r\n"),
    ],
)
def test_a_file_as_people_save_it_gives_the_same_rows(text):
    assert rows(text) == json.dumps(ROWS)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("zip:text\n007\n12\n", [{"zip": "007"}, {"zip": "12"}]),
        ("day\n2026-01-02\n", [{"day": "2026-01-02"}]),
        ("a\n1\n2.5\n", [{"a": 1}, {"a": 2.5}]),
        ("python:text\n3.10\n", [{"python": "3.10"}]),
        ("a,b\n1,\n,nan\n", [{"a": 1}, {"b": "nan"}]),
        ('a;b\n"x;""y""\nz";1,2,3\n', [{"a": 'x;"y"\nz', "b": "1,2,3"}]),
        ('"a,b";c\nx;y\n', [{"a,b": "x", "c": "y"}]),
        ("a\tb\tc\n1\t\t3\n", [{"a": 1, "c": 3}]),
    ],
)
def test_how_cells_get_their_types(text, expected):
    assert rows(text) == json.dumps(expected)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "has no rows"),
        (b"a,b\n", "has no rows"),
        (b"a;b\n1;2\n3;0,5\n", r"line 3: '0,5' is not a plain number.* name the column b:text"),
        (b"a\n1\nn/a\n", "line 3: 'n/a' is not a plain number"),
        (b"a\n007\n", "line 2: '007' is not a plain number"),
        (b'a\n"1,000"\n', "line 2: '1,000' is not a plain number"),
        (b"a,b\n1,2,3\n", "line 2: it has 3 cells, and line 1 names 2 columns"),
        (b"a,b\n\n1\n", "line 3: it has 1 cells"),
        (b"My sweep\n\na,b\n1,2\n", "the names must come first"),
        (b"1,2\n3,4\n", "'1' is no name for column 1"),
        (b"a,a\n1,2\n", "each used once"),
        (b",a\n0,2\n", "column 1 has no name"),
        (b'a,b\n"1,2\n3,4\n', "line 2: not valid CSV"),
        ("a\nä\n".encode("cp1252"), "save it as CSV UTF-8"),
        ("a\n1\n".encode("utf-16"), "save it as CSV UTF-8"),
        (b'[{"a": 1}]', "one object on each line"),
        (b'{"a": 1}\n\n{"a": }\n', "line 3, column 7: not valid JSON"),
        (b'{"a": 1}\n[2]\n', "line 2 must be a JSON object"),
        (b'{"a": NaN}\n', "line 1: NaN is not JSON"),
        pytest.param(b"a\n" + b"1\n" * 100_001, "at most 100000 members", id="too many"),
    ],
)
def test_a_file_that_could_be_misread_is_refused_with_the_cause(content, words):
    with pytest.raises(Invalid, match=words):
        parse_rows(content, "rows.csv")
