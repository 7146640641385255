"""What every use case and controller works with."""

from dataclasses import dataclass, field
from pathlib import Path

from raygate.backends.registry import Backends
from raygate.blobs.base import Blobs
from raygate.domain.config import Config
from raygate.services.authentication.access import Access
from raygate.services.isolation.build_limits import BuildLimits
from raygate.services.isolation.sandbox import Sandbox
from raygate.services.loop_health import Progress
from raygate.services.placements import Placements
from raygate.services.vault import Vault
from raygate.store.db.database import Database


@dataclass
class Settings:
    """What may change while the server runs."""

    config: Config
    vault: Vault
    file: Config
    """What this replica's file says. It is `config`, unless one is stored."""
    version: int = 0
    """The last version of the stored configuration that it has tried to take."""
    problem: str | None = None
    """Why this replica runs on older settings than it was given."""
    others_problem: str | None = None
    """The same, of another replica."""
    url: str = ""
    """Where this replica listens, once it does."""
    certificate: str = ""
    """The chain that it serves there, as PEM, so that jobs can trust it."""


@dataclass(frozen=True, kw_only=True)
class Gateway:
    id: str
    """Shared by all replicas. It marks the clusters and the Ray jobs that are this gateway's."""
    data_dir: Path
    settings: Settings
    db: Database
    blobs: Blobs
    backends: Backends
    access: Access
    build_limits: BuildLimits
    progress: Progress = field(default_factory=Progress)
    sandbox: Sandbox = field(default_factory=Sandbox)
    placements: Placements = field(default_factory=Placements)

    @property
    def config(self) -> Config:
        return self.settings.config

    @property
    def vault(self) -> Vault:
        return self.settings.vault
