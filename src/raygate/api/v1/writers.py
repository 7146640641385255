"""Telling a caller that what they have replaced or removed was another user's."""

from urllib.parse import quote

from fastapi import Response

from raygate.domain.views import PREVIOUS_WRITER


def name_previous_writer(response: Response, user: str | None) -> None:
    if user:
        response.headers[PREVIOUS_WRITER] = quote(user)
