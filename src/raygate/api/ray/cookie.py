"""Reads a token from Ray's own cookie, which is accepted on Ray's routes only."""

from starlette.requests import HTTPConnection

from raygate.api.edge import on_rays_routes
from raygate.domain.errors import Unauthenticated

COOKIE = "ray-authentication-token"


def cookie_token(connection: HTTPConnection) -> str | None:
    """Return the token in Ray's cookie if the request is for one of Ray's routes, and otherwise None.

    Raises Unauthenticated if a web page may have sent the request, since a browser adds cookies for any page.
    """
    if not (on_rays_routes(connection) and (token := connection.cookies.get(COOKIE))):
        return None
    if _may_be_from_a_page(connection):
        raise Unauthenticated("a token in a cookie does not count in a web page's request; send it as Authorization")
    return token


def _may_be_from_a_page(connection: HTTPConnection) -> bool:
    headers = connection.headers
    if "origin" in headers or "referer" in headers:
        return True
    # Browsers send this one only over HTTPS and to loopback. It is "none" for an address that the user typed.
    if site := headers.get("sec-fetch-site"):
        return site != "none"
    return headers.get("user-agent", "").startswith("Mozilla")
