"""Deletes a stopped gateway's local clusters, which would otherwise outlive it."""

import asyncio
from pathlib import Path

from raygate.backends.local.backend import of_data_folder
from raygate.domain.errors import RaygateError
from raygate.domain.states import Cause
from raygate.server.settings import read_config
from raygate.server.wiring import open_gateway
from raygate.store.capacity import clusters


def remove_local_clusters(*, config_file: Path | None, data_dir: Path) -> int:
    """Delete all local clusters, and return how many there were. Their jobs end at the gateway's next start."""
    return asyncio.run(_remove(config_file, data_dir))


async def _remove(config_file: Path | None, data_dir: Path) -> int:
    backend = of_data_folder(data_dir)
    names = await backend.names()
    if not names:
        return 0
    try:
        async with open_gateway(read_config(config_file), data_dir) as gateway:
            for name in names:
                await gateway.db.write(clusters.release, name, "`raygate down` ended it", Cause.CLUSTER_LOST)
    except RaygateError:
        pass  # With a broken configuration the processes must still go; their jobs just get a vaguer reason.
    while not all([await backend.delete(name, None) for name in names]):  # noqa: ASYNC110
        await asyncio.sleep(0.1)
    return len(names)
