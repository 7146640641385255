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
        ("price\n19.90\n2.50\n7\n", [{"price": 19.9}, {"price": 2.5}, {"price": 7}]),
        ("a:number\n3.9\n3.10\n", [{"a": 3.9}, {"a": 3.1}]),
        ("a;b\n1.500;x\n0.25;y\n", [{"a": 1.5, "b": "x"}, {"a": 0.25, "b": "y"}]),
        ("a\n123456789012345678901234567890\n", [{"a": 123456789012345678901234567890}]),
        ("a,b,c\nNO,1:30,0x1f\n", [{"a": "NO", "b": "1:30", "c": "0x1f"}]),
        ('a,b,c,d\n" x "," ", y ," 1"\n', [{"a": " x ", "b": " ", "c": "y", "d": 1}]),
        ("a:text\nTotal\n# 1\n", [{"a": "Total"}, {"a": "# 1"}]),
        ("a\nTotal Recall\n#fff\n", [{"a": "Total Recall"}, {"a": "#fff"}]),
        ("a,b\nmax,1\nmean,1\nsum,1\n", [{"a": "max", "b": 1}, {"a": "mean", "b": 1}, {"a": "sum", "b": 1}]),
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
        (b"a,,b\n0,1,2\n", "column 2 has no name"),
        (b"a\ntrue\nfalse\nn/a\n", "line 4: 'n/a' is not true or false"),
        (b"a\n3.9\n3.10\n", "line 3: '3.10' may be a version; name the column a:number.* a:text"),
        (b"python\n3.10\n3.11\n", "line 2: '3.10' may be a version"),
        (b"a\n+4930123456\n", "line 2: .* may be a phone number"),
        (b"a\n1234e56\n", "line 2: .* or a hash"),
        (b"a;b\nx;950\ny;1.500\n", "line 3: '1.500' may mean thousands"),
        (b"a\n1e999\n", "line 2: the number 1e999 is too large"),
        (b"a\n1e-999\n", "line 2: .* would become 0"),
        (b"a\n9007199254740993.0\n", "line 2: .* would lose digits"),
        (b"a:number\nx\n", "line 2: 'x' is not a plain number"),
        (b"a,b\nx,1\ny,2\nTotal,3\n", "line 4: 'Total' seems to begin a row of totals.* a:text"),
        (b"a,b\nx,1\nSubtotal:,1\ny,2\n", "line 3: 'Subtotal:' seems"),
        (b",b\n0,1\nGRAND TOTAL,1\n", "line 3: 'GRAND TOTAL' seems"),
        (b"a,b,c\n1,x,1\n,Gesamt,1\n", "line 3: 'Gesamt' seems"),
        (b"a,b\nx,0.1\ny,0.2\n,0.3\n", "line 4: it holds the sums"),
        (b"a,b\nx,1\ny,2\nSum,3\n", "line 4: it holds the sums"),
        (b"a,b\nx,y\na,b\nz,y\n", "line 3: it repeats the names of line 1"),
        (b"# my sweep\na\nx\n", "line 1: CSV has no comments"),
        (b"a,b\nx,1\n# y,2\n", "line 3: CSV has no comments"),
        (b'# rates, "new"\n{"a": 1}\n', "line 1: JSON Lines has no comments"),
        (b'{"a": 1}\n// {"a": 2}\n', "line 2: JSON Lines has no comments"),
        (b'{\n  "a": 1\n}\n', "line 1, .* one whole object on each line"),
        (b'{"a": 1, "a": 2}\n', "line 1: the key 'a' appears twice"),
        (b'{"a": 1e-999}\n', "line 1: .* would become 0"),
        (b"PK\x03\x04\x14\0\0\0", "save it as CSV UTF-8"),
        (b'a,b\n"1,2\n3,4\n', "line 2: not valid CSV"),
        ("a\nä\n".encode("cp1252"), "save it as CSV UTF-8"),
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


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-be", "utf-32"])
def test_a_file_from_powershell_or_as_excels_unicode_text_gives_the_same_rows(encoding):
    assert parse_rows(CLEAN.replace(",", "\t").encode(encoding), "rows.txt") == ROWS


@pytest.mark.parametrize(
    "text",
    [",w,h\n0,2,3\n1,4,5\n", '"","w","h"\n"1",2,3\n"2",4,5\n', "\tw\th\nfirst\t2\t3\n7\t4\t5\n"],
    ids=["pandas", "R", "labels"],
)
def test_a_first_column_without_a_name_is_left_out_with_a_remark(text, capsys):
    assert rows(text) == json.dumps([{"w": 2, "h": 3}, {"w": 4, "h": 5}])
    assert "leaving out the first column" in capsys.readouterr().err


def test_a_jsonl_file_is_never_read_as_csv():
    with pytest.raises(Invalid, match="line 1, column 1: not valid JSON"):
        parse_rows(b'My sweep\n{"a": 1}\n', "rows.JSONL")
