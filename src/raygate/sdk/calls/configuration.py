"""The calls for the configuration that all replicas share. For operators."""

from collections.abc import Mapping
from typing import Any

from raygate.domain.configuration.views import ConfigChange, ConfigInfo, ConfigVersion
from raygate.sdk.http.blocking import call
from raygate.sdk.http.transport import Transport, route


class ConfigCalls:
    _transport: Transport

    @call
    async def config(self, version: int | None = None) -> ConfigInfo:
        """Return the gateway's configuration, or an earlier version of it. For operators."""
        return await self._transport.ask(ConfigInfo, "GET", route("config"), params={"version": version})

    @call
    async def config_history(self) -> list[ConfigVersion]:
        """Return the configuration's last 1,000 versions, newest first."""
        return await self._transport.ask(list[ConfigVersion], "GET", route("config", "versions"))

    @call
    async def apply_config(self, content: Mapping[str, Any] | None, *, dry_run: bool = False) -> ConfigChange:
        """Check and store a configuration, and return what it changes.

        With None, the stored configuration is dropped and each server uses its own file again. With `dry_run`, nothing
        is stored.
        """
        if content is None:
            return await self._transport.ask(ConfigChange, "DELETE", route("config"), params={"dry_run": dry_run})
        return await self._transport.ask(
            ConfigChange, "PUT", route("config"), json={"content": content, "dry_run": dry_run}
        )
