"""Renews the short-lived tokens of a single sign-on, in exchange for the key that the login has."""

import contextlib
import json
import threading
import time
from pathlib import Path
from typing import TYPE_CHECKING

from raygate.domain.access.views import ShortToken
from raygate.sdk.login.gateway import Login, home, write_privately

if TYPE_CHECKING:
    from raygate.sdk.http.transport import Transport

SIGN_ON_ROUTES = "/v1/sso/"
_RENEWED_AFTER = 0.75  # The share of a token's lifetime after which it is renewed.


class Renewal:
    """The current token of one login and project. A file shares it with other processes, to spare them a request."""

    def __init__(self, login: Login, project: str | None) -> None:
        self._login = login
        self._project = project
        self._token, self._due = "", 0.0
        self._refused = ""
        self._renewing = threading.Lock()

    async def token(self, transport: "Transport") -> str:
        """Return a valid token: the current one, one that another process saved, or a new one."""
        while time.time() >= self._due:
            # Never wait on the lock itself, since its holder may be a task of the same event loop.
            if not self._renewing.acquire(blocking=False):
                await transport.sleep(0.02)
                continue
            try:
                saved = await transport.work(self._read)
                self._token, self._due = saved or await self._renew(transport)
                break
            finally:
                self._renewing.release()
        return self._token

    def discard(self) -> None:
        """Drop the current token after the gateway refused it, as when the machine slept or a backup was restored."""
        self._refused, self._due = self._token, 0.0

    async def _renew(self, transport: "Transport") -> tuple[str, float]:
        asked_at, made = time.time(), await buy_token(transport, self._login, self._project)
        due = asked_at + _RENEWED_AFTER * made.expires_in
        with contextlib.suppress(OSError):
            await transport.work(write_privately, self._path, {"token": made.token, "due": due})
        return made.token, due

    def _read(self) -> tuple[str, float] | None:
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            kept = json.loads(self._path.read_bytes())
            if time.time() < kept["due"] and kept["token"] != self._refused:
                return str(kept["token"]), kept["due"]
        return None

    @property
    def _path(self) -> Path:
        return home() / "renewed" / f"{_digest(self._login.token)}-{_digest(self._project or '')}.json"


async def buy_token(
    transport: "Transport", login: Login, project: str | None, *, for_session: bool = False
) -> ShortToken:
    """Exchange the login's single sign-on key for a short-lived token in `project`."""
    body, key = {"project": project, "for_session": for_session}, {login.token_header: f"Bearer {login.token}"}
    return await transport.ask(ShortToken, "POST", f"{SIGN_ON_ROUTES}tokens", json=body, headers=key, harmless=True)


def forget_tokens(login: Login) -> None:
    """Delete the login's cached short-lived tokens, for all projects."""
    for path in (home() / "renewed").glob(f"{_digest(login.token)}-*"):
        path.unlink(missing_ok=True)


def _digest(text: str) -> str:
    import hashlib

    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16]
