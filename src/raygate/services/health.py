"""Whether this replica can serve."""

from raygate.services.gateway import Gateway
from raygate.store import identity


async def check(gateway: Gateway) -> None:
    """Raise Unavailable if the database does not answer. The blob store is not checked: most requests do without it."""
    await gateway.db.read(identity.get)
