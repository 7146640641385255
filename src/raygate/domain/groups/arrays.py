"""Which members an array has, written as in Slurm: 0-99, 1,5,9, 0-99:10, and %8 for a cap."""

import functools
import re
from array import array
from collections.abc import Sequence
from typing import NamedTuple

from raygate.domain.errors import Invalid

MOST_MEMBERS = 100_000
MOST_ROW_BYTES = 32 * 2**20
"""The limit on the size of all the rows of an array together."""
_LONGEST_TEXT = 10_000
_RANGE = re.compile(r"([0-9]{1,9})(?:-([0-9]{1,9})(?::([0-9]{1,9}))?)?")


class Array(NamedTuple):
    indices: Sequence[int]
    """The members' indices, ascending. Empty if only a cap is given."""
    cap: int | None


def check_array(text: object) -> str:
    if not isinstance(text, str):
        raise ValueError("give the indices as text, such as 0-99 for a hundred members")
    if len(text) > _LONGEST_TEXT:
        raise ValueError(f"it is longer than {_LONGEST_TEXT} characters; use ranges such as 0-99, or `each`")
    if re.search(r"[0-9]\s+[0-9]", text):
        raise ValueError("put commas between the indices, as in 1,5,9, and no space inside a number")
    parse_array(text := "".join(text.split()))
    return text


@functools.lru_cache(maxsize=32)
def parse_array(text: str) -> Array:
    listed, has_cap, cap = text.partition("%")
    if has_cap and not re.fullmatch(r"0*[1-9][0-9]{0,8}", cap):
        raise ValueError("after % comes how many may run at once, from 1 up, as in 0-99%8")
    ranges = [_range(part) for part in listed.split(",")] if listed or not has_cap else []
    if (size := sum(map(len, ranges))) > MOST_MEMBERS:
        raise ValueError(too_many(size))
    indices = ranges[0] if len(ranges) == 1 else array("l", sorted(set().union(*ranges)))
    return Array(indices, int(cap) if has_cap else None)


def choose_indices(text: str | None, rows: int | None) -> Sequence[int]:
    """Return the indices of an array with this many rows, or with none. Raises Invalid if the two do not agree."""
    indices = parse_array(text).indices if text else ()
    if rows is None and not indices:
        raise Invalid(f"array: {text} gives only a cap; give indices too, as in 0-99{text}, or rows with `each`")
    if rows is not None and indices and indices[-1] >= rows:
        raise Invalid(f"array: there is no row {indices[-1]}; the rows of `each` are numbered 0 to {rows - 1}")
    return indices or range(rows or 0)


def too_many(size: int | str) -> str:
    return f"a group has at most {MOST_MEMBERS} members, and this one has {size}; split it"


def _range(part: str) -> range:
    if not (match := _RANGE.fullmatch(part)):
        raise ValueError(f"{part[:40]!r} is not an index or a range; write 0-99, 1,5,9 or 0-99:10")
    first, last, step = int(match[1]), int(match[2] or match[1]), int(match[3] or 1)
    if last < first or step == 0:
        raise ValueError(f"the range {part} is empty; it needs its lower end first, and a step from 1 up")
    return range(first, last + 1, step)
