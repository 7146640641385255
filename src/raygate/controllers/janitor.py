"""Removing what has passed its retention or lost its owner, and finishing a change of key."""

import asyncio
import logging
import time

from raygate.controllers.loops import surviving
from raygate.services import lifecycle
from raygate.services.gateway import Gateway
from raygate.store import clusters, jobs, logs, packages, secrets, trash
from raygate.store.database import Tx

log = logging.getLogger(__name__)

_BATCH = 200
_SWEEP_INTERVAL = 30.0


class Janitor:
    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        self._resealed_for = ""
        self._swept_at = -_SWEEP_INTERVAL

    async def clean_store(self) -> None:
        db, vault = self._gateway.db, self._gateway.vault
        while await db.write(self._expire_some):
            pass
        while prefixes := await db.read(trash.some, _BATCH):
            for prefix in prefixes:
                await self._gateway.blobs.delete_under(prefix)
            await db.write(trash.remove, prefixes)
        if self._resealed_for != vault.key_id:
            while await db.write(secrets.reseal_some, vault.key_id, vault.reseal, _BATCH):
                pass
            self._resealed_for = vault.key_id
            log.info("every stored value is encrypted with the first key, %s", vault.key_id)

    async def sweep_backends(self) -> None:
        """Delete the clusters that carry this gateway's mark and that the store does not know."""
        if time.monotonic() - self._swept_at >= _SWEEP_INTERVAL:
            self._swept_at = time.monotonic()
            await asyncio.gather(*(self._sweep(name) for name in self._gateway.config.backends))

    async def _sweep(self, backend_name: str) -> None:
        with surviving(f"sweeping back end {backend_name}"):
            backend = self._gateway.backends.get(backend_name)
            # In this order, since a cluster's row is stored before the cluster exists.
            existing = await backend.names()
            for name in existing - (await self._gateway.db.read(clusters.summaries)).keys():
                log.warning("deleting cluster %s, which no job or record accounts for", name)
                await backend.delete(name)

    def _expire_some(self, tx: Tx) -> int:
        retention, now = self._gateway.config.retention, time.time()
        old_jobs = [] if retention.jobs is None else jobs.ended_before(tx, now - retention.jobs, _BATCH)
        for seq in old_jobs:
            lifecycle.forget(tx, seq)
        old_logs = [] if retention.logs is None else logs.closed_before(tx, now - retention.logs, _BATCH)
        for record in old_logs:
            logs.expire(tx, record)
            trash.add(tx, record.prefix)
        return len(old_jobs) + len(old_logs) + packages.remove_unused(tx, now - retention.packages, _BATCH)
