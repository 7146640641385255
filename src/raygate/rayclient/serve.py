"""A cluster's Serve routes."""

import contextlib
import re
from typing import Any

import httpx2

from raygate.rayclient.client import RayClient, RayRefused, RayUnreachable

_PATH = "/api/serve/applications/"
_TIMEOUT = httpx2.Timeout(120, connect=5)  # The first call imports Serve, and the first PUT starts it.
# What pydantic adds to each error: the value, which may be secret, and a link.
_PYDANTIC_DETAIL = re.compile(r" \[type=.*|\n\s*For further information.*")


class ConfigRefused(RayRefused):
    def __init__(self, text: str) -> None:
        text = _PYDANTIC_DETAIL.sub("", text)
        super().__init__(text)
        self.by_position: dict[int, list[str]] = {}
        """The errors that name one of the config's applications."""
        for position, place, message in re.findall(r"^applications\.(\d+)\.?(.*)\n\s+(.*)", text, re.MULTILINE):
            self.by_position.setdefault(int(position), []).append(f"{place}: {message}" if place else message)


async def details(ray: RayClient) -> dict[str, Any]:
    response = _ok(await ray.request("GET", _PATH, timeout=_TIMEOUT))
    with contextlib.suppress(ValueError, TypeError, KeyError):
        if isinstance((body := response.json())["applications"], dict):
            return dict(body)
    raise RayUnreachable("it does not answer as Serve does")


async def apply(ray: RayClient, config: dict[str, Any]) -> None:
    """Serve deletes every app that `config` leaves out. If it refuses any part, it changes nothing."""
    response = await ray.request("PUT", _PATH, json=config, timeout=_TIMEOUT)
    if response.status_code == 400:
        raise ConfigRefused(response.text)
    _ok(response)


async def shut_down(ray: RayClient) -> None:
    _ok(await ray.request("DELETE", _PATH, timeout=_TIMEOUT))


def _ok(response: httpx2.Response) -> httpx2.Response:
    if not response.is_success:
        last_line = response.text.strip().rpartition("\n")[2][:300]
        raise RayUnreachable(f"it answers HTTP {response.status_code}: {last_line}")
    return response
