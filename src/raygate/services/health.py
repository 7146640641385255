"""Whether this replica can serve."""

from raygate.services.gateway import Gateway
from raygate.store import identity


async def check(gateway: Gateway) -> None:
    """Raises Unavailable without a database. Most requests need no blobs, so those are not asked."""
    await gateway.db.read(identity.get)
