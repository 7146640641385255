"""Pages that are bounded in bytes as well as in rows."""

import functools
import operator
from collections.abc import Callable
from typing import Any, TypeVar

from sqlalchemy import JSON, ColumnElement, Select, Text, cast, func, literal_column

from raygate.store.db.database import Tx

T = TypeVar("T")
Query = Select[*tuple[Any, ...]]

PAGE_BYTES = 2 * 2**20
_MEASURED_FIRST = 64  # PostgreSQL reads all the rows that it is asked to measure, so large ones are found early.


def read(tx: Tx, query: Query, limit: int, fetch: Callable[[Tx, Query], list[T]]) -> tuple[list[T], bool]:
    """Return the first rows of an ordered query, and whether more follow.

    There are up to `limit`: the row with which their text passes PAGE_BYTES is the last.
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
