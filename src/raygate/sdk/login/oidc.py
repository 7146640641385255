"""The blocking requests with which a terminal signs in and out through single sign-on."""

import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from raygate.domain.access.views import DeviceCode, Identity, ShortToken
from raygate.sdk.errors import Conflict, Unauthenticated
from raygate.sdk.http.blocking import finish
from raygate.sdk.http.transport import Transport, route
from raygate.sdk.login.gateway import Login
from raygate.sdk.login.renewal import buy_token

_TIMEOUT = 60
_POLL_SECONDS = 1.0


def identity(login: Login) -> Identity:
    """Ask the gateway whose token the login has."""
    with _transport(login) as transport:
        return finish(transport.ask(Identity, "GET", route("me")))


def is_identity_token(token: str) -> bool:
    """Return whether a token has the form of a JWT, which a gateway's own tokens never have."""
    return re.fullmatch(r"eyJ[\w-]*\.[\w-]*\.[\w-]*", token) is not None


def exchange(login: Login) -> ShortToken:
    """Exchange a CI system's identity token, which is the login's `token`, for a short-lived gateway token."""
    with _transport(login) as transport:
        body = {"project": login.project}
        return finish(transport.ask(ShortToken, "POST", route("sso", "exchanges"), json=body, harmless=True))


def device_code(login: Login) -> DeviceCode:
    """Begin a sign-in, and return the code that a person must approve in a browser. Needs no valid token."""
    with _transport(login) as transport:
        return finish(transport.ask(DeviceCode, "POST", route("sso", "device-codes"), harmless=True))


def wait_for_approval(login: Login, code: DeviceCode) -> Identity:
    """Poll until a person has approved the device code, and return who it was. `login.token` is the code's key."""
    give_up = time.monotonic() + code.expires_in - 2 * _POLL_SECONDS
    with _transport(login) as transport:
        while time.monotonic() < give_up:
            try:
                return finish(transport.ask(Identity, "GET", route("me")))
            except Conflict:
                time.sleep(_POLL_SECONDS)
    raise Unauthenticated("nobody entered the code in time; run `raygate login` again")


def sign_out(login: Login) -> None:
    """End the login's single sign-on session at the gateway."""
    with _transport(login, timeout=10) as transport:
        finish(transport.send("DELETE", route("sso", "tokens")))


def for_rays_clients(login: Login) -> tuple[Login, ShortToken | None]:
    """Return the login with a token that Ray's clients can send, and that token's details if it is new.

    A single sign-on key is exchanged for a token, since those clients cannot renew one.
    """
    if not login.renews:
        return login, None
    project = os.environ.get("RAYGATE_PROJECT") or login.project
    with _transport(login) as transport:
        made = finish(buy_token(transport, login, project, for_session=True))
    return replace(login, token=made.token), made


@contextmanager
def _transport(login: Login, timeout: float = _TIMEOUT) -> Iterator[Transport]:
    transport = Transport(login, login.project, timeout, blocking=True)
    try:
        yield transport
    finally:
        finish(transport.close())
