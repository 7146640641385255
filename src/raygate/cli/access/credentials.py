"""Gets the credentials for `raygate login`: a token, a CI system's identity token, or a sign-in in a browser."""

import os
import sys
import threading
import webbrowser
from dataclasses import replace

from raygate.cli.access.access import read_hidden
from raygate.cli.output import remark
from raygate.domain.access.views import DeviceCode, Identity
from raygate.domain.errors import Invalid, NotFound
from raygate.domain.quantities import format_duration
from raygate.sdk.login import oidc
from raygate.sdk.login.gateway import Login, check_token, environment_token


def sign_in(draft: Login, *, with_token: bool, device_code: bool) -> tuple[Login, Identity]:
    """Get credentials that the gateway accepts, and return the login `draft` with them, and whose they are."""
    if device_code:
        return _as_person(draft, oidc.device_code(draft), open_browser=False)
    at_terminal = sys.stdin.isatty()
    token = environment_token(draft.address) or ("" if at_terminal else read_hidden("Token").strip())
    if not (token or with_token) and (code := _offered_code(draft)):
        return _as_person(draft, code, open_browser=_has_browser())
    if not (token := token or (read_hidden("Token").strip() if at_terminal else "")):
        raise Invalid("no token came on standard input; pipe it in, or set RAYGATE_TOKEN")
    login = replace(draft, token=check_token(token))
    if oidc.is_identity_token(login.token):
        made = oidc.exchange(login)
        login = replace(login, token=made.token)
        remark(f"exchanged the identity token for one that lasts {format_duration(made.expires_in)}")
    return login, oidc.identity(login)


def _offered_code(draft: Login) -> DeviceCode | None:
    """Begin a sign-in through the browser. Return None if the gateway has no single sign-on."""
    try:
        return oidc.device_code(draft)
    except NotFound:
        return None


def _as_person(draft: Login, code: DeviceCode, *, open_browser: bool) -> tuple[Login, Identity]:
    """Show the device code's URL, wait until a person approves it, and return the login and who that was."""
    link = f"{draft.address}{code.path}?code={code.code}"
    remark(f"your code is {code.code}; to sign in, open this address in a browser on any device:\n\n  {link}\n")
    if open_browser:  # On a thread, since some launchers return only when the browser ends.
        threading.Thread(target=webbrowser.open, args=[link], daemon=True).start()
    login = replace(draft, token=code.key)
    return login, oidc.wait_for_approval(login, code)


def _has_browser() -> bool:
    """Return whether a graphical browser can be opened. With no display, Python would start a text browser here."""
    return sys.platform != "linux" or any(os.environ.get(name) for name in ("BROWSER", "DISPLAY", "WAYLAND_DISPLAY"))
