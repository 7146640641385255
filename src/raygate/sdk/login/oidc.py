"""The requests with which a terminal signs in and out. They block."""

import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from raygate.domain.access.views import DeviceCode, ShortToken
from raygate.domain.views import Identity
from raygate.sdk.errors import Conflict, Unauthenticated
from raygate.sdk.http.blocking import finish
from raygate.sdk.http.transport import Link, route
from raygate.sdk.login.gateway import Login
from raygate.sdk.login.renewal import buy_token

_TIMEOUT = 60
_POLL_SECONDS = 1.0


def identity(login: Login) -> Identity:
    with _link(login) as link:
        return finish(link.ask(Identity, "GET", route("me")))


def is_identity_token(token: str) -> bool:
    """Whether it has the form of a JWT, which no token of a gateway has."""
    return re.fullmatch(r"eyJ[\w-]*\.[\w-]*\.[\w-]*", token) is not None


def exchange(login: Login) -> ShortToken:
    """Exchange the login's token, which is a CI system's identity token."""
    with _link(login) as link:
        wish = {"project": login.project}
        return finish(link.ask(ShortToken, "POST", route("sso", "exchanges"), json=wish, harmless=True))


def device_code(login: Login) -> DeviceCode:
    """Begin a sign-in. The login's token is not looked at."""
    with _link(login) as link:
        return finish(link.ask(DeviceCode, "POST", route("sso", "device-codes"), harmless=True))


def wait_for_approval(login: Login, code: DeviceCode) -> Identity:
    """Wait until a person has entered the code. The login holds its key."""
    give_up = time.monotonic() + code.expires_in - 2 * _POLL_SECONDS
    with _link(login) as link:
        while time.monotonic() < give_up:
            try:
                return finish(link.ask(Identity, "GET", route("me")))
            except Conflict:
                time.sleep(_POLL_SECONDS)
    raise Unauthenticated("nobody entered the code in time; run `raygate login` again")


def sign_out(login: Login) -> None:
    with _link(login, timeout=10) as link:
        finish(link.send("DELETE", route("sso", "tokens")))


def for_rays_clients(login: Login) -> tuple[Login, ShortToken | None]:
    """Return the login with a token that can be sent as it is, and that token's details if it was made just now."""
    if not login.renews:
        return login, None
    project = os.environ.get("RAYGATE_PROJECT") or login.project
    with _link(login) as link:
        made = finish(buy_token(link, login, project, for_session=True))
    return replace(login, token=made.token), made


@contextmanager
def _link(login: Login, timeout: float = _TIMEOUT) -> Iterator[Link]:
    link = Link(login, login.project, timeout, blocking=True)
    try:
        yield link
    finally:
        finish(link.close())
