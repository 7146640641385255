"""Reads long lists a page at a time. A page is bounded in bytes as well as in rows."""

import functools
import operator
import re
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from sqlalchemy import (
    JSON,
    BigInteger,
    ColumnElement,
    Integer,
    Select,
    Text,
    cast,
    func,
    literal,
    literal_column,
    tuple_,
)

from raygate.domain.errors import Invalid
from raygate.domain.views import Page
from raygate.store.db.database import Tx

T = TypeVar("T")
Query = Select[*tuple[Any, ...]]

PAGE_BYTES = 2 * 2**20
_MEASURED_FIRST = 64  # PostgreSQL reads all the rows that it is asked to measure, so large ones are found early.


def by_key(
    tx: Tx,
    query: Query,
    key: Sequence[ColumnElement[Any]],
    cursor: str | None,
    limit: int,
    fetch: Callable[[Tx, Query], list[T]],
    *,
    descending: bool = False,
) -> Page[T]:
    """Return the page of a query's rows that follows `cursor`, in order of the columns of `key`.

    The key must be unique, and `fetch` must return items that have its columns as attributes. A cursor is the key of
    the last item, joined by slashes, so only the last column may contain one.
    """
    if cursor:
        parts = [*cursor.split("/", len(key) - 1), *[""] * len(key)]
        last = [_value_for(column, part) for column, part in zip(key, parts, strict=False)]
        own, given = (key[0], last[0]) if len(key) == 1 else (tuple_(*key), tuple_(*last))
        query = query.where(own < given if descending else own > given)
    order = (column.desc() if descending else column for column in key)
    items, more = read(tx, query.order_by(None).order_by(*order), limit, fetch)
    following = "/".join(str(getattr(items[-1], column.name)) for column in key) if more else None
    return Page(items=items, next_cursor=following)


def number_in(cursor: str) -> int:
    """Parse a cursor that is a number. Raises Invalid if it is not one."""
    if not re.fullmatch(r"[0-9]{1,18}", cursor):
        raise Invalid("that cursor is not one that the gateway gave; start again without it")
    return int(cursor)


def all_rows(tx: Tx, query: Query) -> list[Any]:
    """Fetch a query's rows as they are."""
    return list(tx.execute(query))


def _value_for(column: ColumnElement[Any], part: str) -> ColumnElement[Any]:
    return literal(number_in(part), BigInteger) if isinstance(column.type, Integer) else literal(part)


def read(tx: Tx, query: Query, limit: int, fetch: Callable[[Tx, Query], list[T]]) -> tuple[list[T], bool]:
    """Return the first rows of an ordered query, and whether more follow.

    At most `limit` rows are returned. The row that takes their text past PAGE_BYTES is the last.
    """
    sizes = query.with_only_columns(_size_of(*query.selected_columns), maintain_column_froms=True)
    for most in sorted({min(limit, _MEASURED_FIRST), limit}):
        with tx.execute(sizes.limit(most)) as result:
            count, total = 0, 0
            for size in result.scalars():
                count, total = count + 1, total + size
                if total > PAGE_BYTES:
                    break
        if count < most or total > PAGE_BYTES:
            break
    if not count:
        return [], False
    found = fetch(tx, query.limit(count + 1))
    return found[:count], len(found) > count


@functools.cache
def _size_of(*columns: ColumnElement[Any]) -> ColumnElement[int]:
    texts = (cast(column, Text) for column in columns if isinstance(column.type, Text | JSON))
    return functools.reduce(operator.add, (func.coalesce(func.length(text), literal_column("0")) for text in texts))
