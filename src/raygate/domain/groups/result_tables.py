"""A group as a table: a row for each member, with its arguments beside its result."""

from collections.abc import Sequence
from typing import Any

from raygate.domain.groups.views import MemberInfo


def result_table(members: Sequence[MemberInfo]) -> tuple[list[str], list[list[Any]]]:
    """Return the headings and the rows. A result that is an object gets a column for each key.

    A name that an earlier column has gets `arguments.` or `result.` in front.
    """
    arguments = list(dict.fromkeys(key for member in members for key in member.arguments or ()))
    keys = list(dict.fromkeys(key for member in members for key in _keyed(member.result)))
    has_plain = any(_plain(member.result) is not None for member in members)
    headings = dict.fromkeys(["step" if members and members[0].step else "index", "state"])
    for source, names in (("arguments", arguments), ("result", [*keys, *["result"] * has_plain])):
        for name in names:
            while name in headings:
                name = f"{source}.{name}"
            headings[name] = None
    rows = [
        [
            member.step or member.index,
            str(member.state),
            *map((member.arguments or {}).get, arguments),
            *map(_keyed(member.result).get, keys),
            *[_plain(member.result)] * has_plain,
        ]
        for member in members
    ]
    return list(headings), rows


def _keyed(result: object) -> dict[str, Any]:
    return result if isinstance(result, dict) else {}


def _plain(result: object) -> object:
    return None if isinstance(result, dict) else result
