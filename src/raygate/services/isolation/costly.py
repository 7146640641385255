"""The mark on routes whose work grows with what a project has stored, or with what it sends as a stream."""

from collections.abc import Hashable
from typing import TypeVar

_Route = TypeVar("_Route", bound=Hashable)
_marked: set[Hashable] = set()


def costly(route: _Route) -> _Route:
    """Mark a route's function as costly, so that its requests count against their project's concurrency limit.

    Do not mark a route that waits, for a cluster or for events: it would block the project's other requests.
    """
    _marked.add(route)
    return route


def is_costly(route: Hashable) -> bool:
    return route in _marked
