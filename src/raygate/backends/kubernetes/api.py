"""The few calls that Raygate makes to Kubernetes' API server, on objects as plain JSON."""

import json
from collections.abc import AsyncIterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any
from urllib.parse import quote

import httpx2

from raygate.backends.kubernetes.credentials import Login, log_in
from raygate.domain.backend_config import KubernetesAccess
from raygate.domain.errors import Unavailable

Object = dict[str, Any]

_TIMEOUT = 30
_PAGE = 500
_WATCH_SECONDS = 120
# Without this, the server drops a misspelt field in silence.
_STRICT = {"fieldValidation": "Strict"}
_DENIALS = ("denied the request", "denied request")


@dataclass(frozen=True)
class Kind:
    api_version: str
    name: str
    plural: str

    @property
    def group(self) -> str:
        return self.api_version.rpartition("/")[0]

    def path(self, namespace: str | None = None, name: str | None = None) -> str:
        steps = ["apis" if self.group else "api", self.api_version]
        steps += ["namespaces", quote(namespace, safe="")] if namespace else []
        steps += [self.plural, quote(name, safe="")] if name else [self.plural]
        return "/" + "/".join(steps)

    def object(self, metadata: Object, **fields: Any) -> Object:
        return {"apiVersion": self.api_version, "kind": self.name, "metadata": metadata, **fields}


EVENT = Kind("v1", "Event", "events")
NAMESPACE = Kind("v1", "Namespace", "namespaces")
NODE = Kind("v1", "Node", "nodes")
POD = Kind("v1", "Pod", "pods")
SECRET = Kind("v1", "Secret", "secrets")
SERVICE = Kind("v1", "Service", "services")
NETWORK_POLICY = Kind("networking.k8s.io/v1", "NetworkPolicy", "networkpolicies")
RAY_CLUSTER = Kind("ray.io/v1", "RayCluster", "rayclusters")


class Refused(Unavailable):
    """The API server understood the request, and would refuse it again."""

    def __init__(self, code: int, message: str) -> None:
        super().__init__(message)
        self.code = code

    @property
    def is_for_content(self) -> bool:
        """The object itself is at fault, by its schema or by an admission webhook or policy, and not the set-up."""
        return self.code in (400, 413, 422) or any(words in str(self) for words in _DENIALS)


def labels(item: Object) -> dict[str, str]:
    return item["metadata"].get("labels") or {}


def condition(item: Object, kind: str, status: str | None = None) -> Object | None:
    conditions = item.get("status", {}).get("conditions") or ()
    return next((c for c in conditions if c["type"] == kind and status in (None, c["status"])), None)


class Api:
    """Connects at first use. Every failure is an Unavailable."""

    def __init__(self, access: KubernetesAccess) -> None:
        self._access = access

    @cached_property
    def login(self) -> Login:
        return log_in(self._access)

    @cached_property
    def _http(self) -> httpx2.AsyncClient:
        return httpx2.AsyncClient(
            base_url=self.login.server,
            verify=self.login.ssl_context,
            auth=self.login.auth,
            timeout=_TIMEOUT,
            limits=httpx2.Limits(max_connections=None, max_keepalive_connections=20),  # Each watch holds one.
            trust_env=self.login.own_namespace is None,  # A pod's proxy settings are for the way out of the cluster.
        )

    async def close(self) -> None:
        if "_http" in vars(self):
            await self._http.aclose()

    async def read(self, path: str) -> Object | None:
        return await self._call_unless(404, "GET", path)

    async def get(self, kind: Kind, namespace: str | None, name: str) -> Object | None:
        return await self.read(kind.path(namespace, name))

    async def items(self, kind: Kind, namespace: str | None = None, selector: str = "") -> list[Object]:
        return (await self.snapshot(kind, namespace, selector))[0]

    async def snapshot(self, kind: Kind, namespace: str | None, selector: str) -> tuple[list[Object], str]:
        """The objects whose labels match, and the version to watch from. A kind that is not installed has none."""
        items: list[Object] = []
        query = {"labelSelector": selector, "limit": _PAGE}
        while page := await self._call_unless(404, "GET", kind.path(namespace), params=query):
            items += page["items"] or ()
            if not page["metadata"].get("continue"):
                return items, page["metadata"]["resourceVersion"]
            query["continue"] = page["metadata"]["continue"]
        return [], ""

    async def changes(self, kind: Kind, namespace: str, selector: str, since: str) -> AsyncIterator[tuple[str, Object]]:
        """Each change and its object, for two minutes or until the server has forgotten `since`."""
        query = {"watch": "1", "labelSelector": selector, "resourceVersion": since, "timeoutSeconds": _WATCH_SECONDS}
        timeout = httpx2.Timeout(_TIMEOUT, read=_WATCH_SECONDS + _TIMEOUT)
        try:
            async with self._http.stream("GET", kind.path(namespace), params=query, timeout=timeout) as response:  # type: ignore[arg-type]
                await _check(response)
                pending = b""
                async for chunk in response.aiter_bytes():
                    *lines, pending = (pending + chunk).split(b"\n")
                    for change in map(json.loads, lines):
                        if change["type"] == "ERROR":
                            return
                        yield change["type"], change["object"]
        except (httpx2.HTTPError, ValueError) as error:
            raise self._unreachable(error) from None

    async def create(self, kind: Kind, item: Object, *, dry_run: bool = False) -> Object | None:
        """None if it exists already. A dry run meets the same permissions and webhooks, and stores nothing."""
        path = kind.path(item["metadata"].get("namespace"))
        query = _STRICT | ({"dryRun": "All"} if dry_run else {})
        return await self._call_unless(409, "POST", path, json=item, params=query)

    async def apply(self, kind: Kind, item: Object) -> Object:
        path = kind.path(item["metadata"].get("namespace"), item["metadata"]["name"])
        query = _STRICT | {"fieldManager": "raygate", "force": "true"}
        headers = {"Content-Type": "application/apply-patch+yaml"}
        return await self._call("PATCH", path, json=item, params=query, headers=headers)

    async def delete(self, kind: Kind, item: Object) -> None:
        """Begin to delete this very object. It stays until all that it owns has gone."""
        metadata = item["metadata"]
        options = {"propagationPolicy": "Foreground", "preconditions": {"uid": metadata["uid"]}}
        await self._call_unless(404, "DELETE", kind.path(metadata.get("namespace"), metadata["name"]), json=options)

    async def _call_unless(self, expected: int, method: str, path: str, **options: Any) -> Object | None:
        try:
            return await self._call(method, path, **options)
        except Refused as refusal:
            if refusal.code != expected:
                raise
            return None

    async def _call(self, method: str, path: str, **options: Any) -> Object:
        try:
            response = await self._http.request(method, path, **options)
            await _check(response)
            return dict(response.json())
        except (httpx2.HTTPError, ValueError) as error:
            raise self._unreachable(error) from None

    def _unreachable(self, error: Exception) -> Unavailable:
        # A complaint about our own request would quote its token.
        detail = "" if isinstance(error, httpx2.LocalProtocolError) else str(error)
        return Unavailable(f"cannot reach Kubernetes at {self.login.server}: {detail or type(error).__name__}")


async def _check(response: httpx2.Response) -> None:
    if response.is_success:
        return
    await response.aread()
    is_status = response.headers.get("Content-Type") == "application/json"
    message = f"Kubernetes says: {response.json().get('message') if is_status else response.reason_phrase}"
    if response.status_code in (400, 403, 404, 409, 413, 422):
        raise Refused(response.status_code, message)
    raise Unavailable(message)
