"""Tells a caller that the file or secret which they replaced or removed was another user's."""

from urllib.parse import quote

from fastapi import Response

from raygate.domain.views import PREVIOUS_WRITER


def name_previous_writer(response: Response, user: str | None) -> None:
    """Set the X-Raygate-Previous-Writer header to `user`, if there is one."""
    if user:
        response.headers[PREVIOUS_WRITER] = quote(user)
