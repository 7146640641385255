"""Serves the style sheets and scripts. Their URL changes with their content, so a browser may cache them for ever."""

import hashlib
from importlib.resources import files

from fastapi import APIRouter, Response

from raygate.domain.errors import NotFound

_TYPES = {"css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
_FILES = {file.name: file.read_bytes() for file in (files("raygate.web") / "static").iterdir()}

EDITION = hashlib.sha256(repr(sorted(_FILES.items())).encode()).hexdigest()[:12]

router = APIRouter()


@router.get("/static/{edition}/{name}")
async def asset(edition: str, name: str) -> Response:
    """Serve a static file. It may be cached only if `edition` is this replica's."""
    if name not in _FILES:
        raise NotFound("there is no such file")
    # A page that was opened before an upgrade may still ask for its own edition.
    keep = "max-age=31536000, immutable" if edition == EDITION else "no-store"
    headers = {"Cache-Control": keep, "X-Content-Type-Options": "nosniff"}
    return Response(_FILES[name], media_type=_TYPES[name.rpartition(".")[2]], headers=headers)
