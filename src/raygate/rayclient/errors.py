class RayUnreachable(Exception):
    """No usable answer. The request may or may not have taken effect."""


class RayRefused(Exception):
    """Ray will never accept this request."""
