"""The HTTP clients through which requests are passed on to clusters."""

import functools
from collections.abc import AsyncGenerator
from http.cookiejar import DefaultCookiePolicy

import httpx2
from starlette.requests import HTTPConnection

from raygate.rayclient.endpoint import Endpoint, ProxyCredentials
from raygate.rayclient.errors import RayUnreachable

_MOST_CLIENTS = 256


class Upstreams:
    """Keeps one HTTP client, with its pool of connections, for each recently used endpoint."""

    def __init__(self) -> None:
        self._clients: dict[str, tuple[Endpoint, httpx2.AsyncClient]] = {}

    def client(self, endpoint: Endpoint) -> httpx2.AsyncClient:
        """Return the HTTP client for an endpoint, and make a new one if there is none or the endpoint has changed."""
        known, client = self._clients.pop(endpoint.url, (None, None))
        if client is None or known != endpoint:
            client = _new_client(endpoint)
        self._clients[endpoint.url] = endpoint, client
        if len(self._clients) > _MOST_CLIENTS:
            # Not closed, since a stream may still be using it.
            del self._clients[next(iter(self._clients))]
        return client


def upstreams_of(connection: HTTPConnection) -> Upstreams:
    """Return the pool of clients that belongs to the request's app."""
    return _upstreams(connection.app)


@functools.cache
def _upstreams(_app: object) -> Upstreams:
    return Upstreams()


def _new_client(endpoint: Endpoint) -> httpx2.AsyncClient:
    """Make a client that keeps no cookies and adds only the endpoint's headers. Each request sets its own timeout."""
    client = httpx2.AsyncClient(
        base_url=endpoint.url,
        headers=endpoint.headers,
        auth=_ProxyAuth(endpoint.credentials) if endpoint.credentials else None,
        verify=endpoint.trust,
        trust_env=False,
        limits=httpx2.Limits(max_connections=None, max_keepalive_connections=8),
    )
    client.cookies.jar.set_policy(DefaultCookiePolicy(allowed_domains=[]))
    for default in ("accept", "accept-encoding", "user-agent"):
        del client.headers[default]
    return client


class _ProxyAuth(httpx2.Auth):
    def __init__(self, credentials: ProxyCredentials) -> None:
        self._credentials = credentials

    async def async_auth_flow(self, request: httpx2.Request) -> AsyncGenerator[httpx2.Request, httpx2.Response]:
        try:
            response = yield await self._signed(request)
            renewed = response.status_code == 401 and await self._credentials.renew()
            if renewed and isinstance(request.stream, httpx2.ByteStream):  # A streamed body cannot be sent again.
                yield await self._signed(request)
        except RayUnreachable as error:
            raise httpx2.ConnectError(str(error)) from None

    async def _signed(self, request: httpx2.Request) -> httpx2.Request:
        if authorization := await self._credentials.authorization():
            request.headers["Authorization"] = authorization
        return request
