"""The configured back ends, built when first used and again when their configuration changes."""

from collections.abc import Callable
from pathlib import Path

from raygate.backends.base import Backend
from raygate.backends.local.backend import LocalBackend
from raygate.domain.backend_config import AttachedConfig, BackendConfig, LocalConfig
from raygate.domain.config import Config
from raygate.domain.errors import Unavailable, missing_extra


class Backends:
    def __init__(self, config: Callable[[], Config], gateway_id: str, data_dir: Path) -> None:
        self._config = config
        self._gateway_id = gateway_id
        self._data_dir = data_dir
        self._built: dict[str, tuple[BackendConfig, Backend]] = {}
        self._replaced: list[Backend] = []

    def settings(self, name: str) -> BackendConfig:
        """One that a reload has removed still serves the clusters that it has."""
        if name in self._config().backends:
            return self._config().backends[name]
        if name in self._built:
            return self._built[name][0]
        raise Unavailable(f"its back end {name} is no longer configured; put it back until its clusters are gone")

    def get(self, name: str) -> Backend:
        settings = self.settings(name)
        built = self._built.get(name)
        if built is None or built[0] != settings:
            self._built[name] = (settings, self._build(settings))
            self._replaced += [built[1]] if built else []
        return self._built[name][1]

    def local(self, name: str) -> LocalBackend | None:
        """The back end, if its clusters are on this machine."""
        backend = self.get(name) if isinstance(self.settings(name), LocalConfig) else None
        return backend if isinstance(backend, LocalBackend) else None

    async def close(self) -> None:
        for backend in [*self._replaced, *(backend for _, backend in self._built.values())]:
            await backend.close()
        self._replaced, self._built = [], {}

    def _build(self, settings: BackendConfig) -> Backend:
        if isinstance(settings, LocalConfig):
            return LocalBackend(settings, self._data_dir)
        try:
            if isinstance(settings, AttachedConfig):
                from raygate.backends.attached import AttachedBackend

                return AttachedBackend(settings)
            from raygate.backends.kuberay.backend import KubeRayBackend
        except ModuleNotFoundError:
            raise missing_extra("kubernetes", "a back end on Kubernetes") from None
        return KubeRayBackend(settings, self._gateway_id, self._namespaces)

    def _namespaces(self) -> set[str]:
        return {str(project.namespace) for project in self._config().projects.values()}
