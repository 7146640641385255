"""The ways in which a request to Ray fails."""

from raygate.domain.capacity.cluster_errors import ClusterRefused, ClusterUnreachable


class RayUnreachable(ClusterUnreachable):
    """Ray gave no usable answer. The request may or may not have taken effect."""


class RayUnauthorized(RayUnreachable):
    """The cluster, or a proxy before it, rejects the gateway's credentials. Its jobs may be running well."""


class LogMissing(RayUnreachable):
    """Ray answers that it has no such log file, or no such node."""


class RayRefused(ClusterRefused):
    """Ray will never accept this request."""
