class RayUnreachable(Exception):
    """The cluster gave no usable answer. The request may or may not have taken effect."""


class RayUnauthorized(RayUnreachable):
    """The cluster, or a proxy before it, rejects the gateway's credentials. Its jobs may be running well."""


class LogMissing(RayUnreachable):
    """Ray answers that it has no such log file, or no such node."""


class RayRefused(Exception):
    """Ray will never accept this request."""
