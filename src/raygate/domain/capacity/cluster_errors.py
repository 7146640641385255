"""The ways in which a request to a cluster fails, whichever runner sent it."""


class ClusterUnreachable(Exception):
    """The cluster gave no usable answer. The request may or may not have taken effect."""


class ClusterRefused(Exception):
    """The cluster will never accept this request."""
