"""Finds a RayCluster's head: by its Service from inside Kubernetes, and through the API server from outside."""

from raygate.backends.kubernetes.api import Api
from raygate.backends.kubernetes.credentials import ApiServerCredentials
from raygate.backends.kubernetes.objects import SERVICE, Object
from raygate.domain.errors import Unavailable
from raygate.rayclient.endpoint import Endpoint


async def head_endpoints(api: Api, cluster: Object) -> dict[str, Endpoint]:
    """Return an endpoint for each port of the head's Service, by the port's name. One is always `dashboard`."""
    namespace, name = cluster["metadata"]["namespace"], cluster["metadata"]["name"]
    service_name = cluster.get("status", {}).get("head", {}).get("serviceName") or f"{name}-head-svc"
    service = await api.get(SERVICE, namespace, service_name)
    if not service:
        raise Unavailable(f"the RayCluster {namespace}/{name} has no head Service yet")
    ports = {port.get("name"): port["port"] for port in service["spec"].get("ports", ())}
    if "dashboard" not in ports:
        raise Unavailable(f"the Service {namespace}/{service_name} has no port named dashboard")
    login = api.login
    if login.own_namespace:
        return {port: Endpoint(url=f"http://{service_name}.{namespace}.svc:{ports[port]}") for port in ports}
    proxy = login.server + SERVICE.path(namespace, service_name)
    credentials = ApiServerCredentials(login.auth) if login.auth else None
    return {
        port: Endpoint(url=f"{proxy}:{port}/proxy", ssl_context=login.ssl_context, credentials=credentials)
        for port in ports
    }
