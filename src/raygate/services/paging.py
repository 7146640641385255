"""Cursors over rows that are listed newest first."""

import re
from collections.abc import Sequence

from raygate.domain.errors import Invalid


def position_of(cursor: str | None) -> int | None:
    if not cursor:
        return None
    if not re.fullmatch(r"[0-9]{1,18}", cursor):
        raise Invalid("that cursor is not one that the gateway gave; start again without it")
    return int(cursor)


def next_cursor(positions: Sequence[int], limit: int) -> str | None:
    """Return the next page's cursor, or None on the last. Pass the positions of a query for `limit + 1` rows."""
    return str(positions[limit - 1]) if len(positions) > limit else None
