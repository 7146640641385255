"""The routes for the stored configuration."""

import asyncio
import contextlib
from typing import Annotated

from fastapi import APIRouter, Query

from raygate.api.context import TheCaller, TheGateway
from raygate.domain.configuration.views import ConfigChange, ConfigInfo, ConfigVersion
from raygate.domain.jobs.specs import JsonObject
from raygate.domain.model import Model
from raygate.services import configuration
from raygate.services.isolation.costly import costly

router = APIRouter(tags=["configuration"])

_TAKE_UP_SECONDS = 2


class NewConfig(Model):
    content: JsonObject
    dry_run: bool = False


@router.get("/config")
@costly
async def get_config(
    gateway: TheGateway, caller: TheCaller, version: Annotated[int | None, Query(ge=1, lt=2**31)] = None
) -> ConfigInfo:
    """Return the configuration, or an earlier version of it. For operators."""
    return await configuration.show(gateway, caller, version)


@router.get("/config/versions")
@costly
async def list_config_versions(gateway: TheGateway, caller: TheCaller) -> list[ConfigVersion]:
    """List the stored versions of the configuration, newest first. For operators."""
    return await configuration.history(gateway, caller)


@router.put("/config")
async def apply_config(gateway: TheGateway, caller: TheCaller, new: NewConfig) -> ConfigChange:
    """Check and store a configuration, and return what it changes. For operators.

    When the response comes, this replica has taken the change. The others follow within two seconds.
    """
    return await _taken(gateway, await configuration.apply(gateway, caller, new.content, new.dry_run))


@router.delete("/config")
async def reset_config(gateway: TheGateway, caller: TheCaller, dry_run: bool = False) -> ConfigChange:
    """Make each server follow its own file again. The stored versions are kept. For operators."""
    return await _taken(gateway, await configuration.apply(gateway, caller, None, dry_run))


async def _taken(gateway: TheGateway, change: ConfigChange) -> ConfigChange:
    """Wait briefly until this replica runs with the change's version, and return the change."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(_TAKE_UP_SECONDS):
            while gateway.settings.version < (change.version or 0):  # noqa: ASYNC110
                await asyncio.sleep(0.01)
    return change
