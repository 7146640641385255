"""The configuration file and the key file, read at start and again whenever they change."""

import asyncio
import contextlib
import logging
import secrets
from pathlib import Path

from raygate.backends.local.machine import this_machine
from raygate.blobs.disk import write_durably
from raygate.domain.config import Config, load_config
from raygate.domain.errors import Invalid, RaygateError, Unavailable
from raygate.domain.yaml_files import load_mapping
from raygate.services.access.vault import Vault
from raygate.services.gateway import Gateway
from raygate.store import identity, signals
from raygate.store.database import Database

log = logging.getLogger(__name__)

_WATCH_INTERVAL = 0.5


def read_config(path: Path | None) -> Config:
    if path is None:
        return load_config({}, this_machine())
    return load_config(load_mapping(_content(path), str(path)), this_machine(), str(path))


def key_file(config: Config, data_dir: Path) -> Path:
    return config.server.key_file or data_dir / "secret-key"


async def open_vault(db: Database, path: Path) -> Vault:
    """Makes the key file for a new database, and refuses one that does not open an existing database."""
    known = await db.read(identity.get)
    if known is None and not path.exists():  # noqa: ASYNC240
        write_durably(path, f"{secrets.token_urlsafe(32)}\n".encode())
    try:
        vault = Vault(path.read_text("utf-8-sig", "replace").split())  # noqa: ASYNC240
    except OSError as error:
        raise Invalid(f"cannot read the key file {path}: {error.strerror}; the database needs its own key") from None
    if known and not vault.opens(known[1]):
        raise Invalid(f"{path} lacks the key with which the database is encrypted; put that key back in it")
    return vault


def warn_of_shared_users(config: Config) -> None:
    """Warn where local jobs of several projects run as one OS user, since each can then read the others' data."""
    local = {name for name, flavor in config.flavors.items() if config.backends[flavor.backend].on_gateway_machine}
    by_user: dict[str | None, list[str]] = {}
    for name, project in config.projects.items():
        if any(local & config.queues[queue].quota.keys() for queue in project.queues):
            by_user.setdefault(project.run_as, []).append(name)
    for user, projects in by_user.items():
        if len(projects) > 1 or (user is None and len(config.projects) > 1):
            log.warning(
                "not isolated: local jobs of %s run as %s; give each project its own run_as user",
                ", ".join(projects),
                f"the one OS user {user}" if user else "the gateway's OS user, and can read every project's data",
            )


async def watch(gateway: Gateway, config_file: Path | None) -> None:
    keys = key_file(gateway.config, gateway.data_dir)
    loaded, previous = None, _contents(config_file, keys)
    while True:
        await asyncio.sleep(_WATCH_INTERVAL)
        current = _contents(config_file, keys)
        # The same content twice in a row, so that a file is not read while an editor is writing it.
        if current == previous != loaded:
            try:
                await _reload(gateway, config_file, keys)
            except Unavailable:
                continue
            except RaygateError as error:
                log.error("the change is refused, and the old settings stay: %s", error)
            loaded = current
        previous = current


def _contents(*paths: Path | None) -> list[bytes]:
    contents = []
    for path in filter(None, paths):
        with contextlib.suppress(OSError):
            contents.append(path.read_bytes())
    return contents


async def _reload(gateway: Gateway, config_file: Path | None, keys: Path) -> None:
    config, vault = read_config(config_file), await open_vault(gateway.db, keys)
    # Far likelier a failed save than a wish to drop every queue and project.
    if config_file and not _content(config_file).strip() and config != gateway.config:
        raise Invalid(f"{config_file} is empty; to go back to the defaults, write {{}} in it")
    if config.server != gateway.config.server:
        log.warning("changes to the server section take effect at the next start")
    config = config.model_copy(update={"server": gateway.config.server})
    unchanged = config == gateway.config and vault.key_id == gateway.vault.key_id
    gateway.settings.config, gateway.settings.vault = config, vault
    if unchanged:
        return
    warn_of_shared_users(config)
    gateway.db.notify([signals.ADMISSION, signals.CLEANUP])
    log.info("the configuration is reloaded")


def _content(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise Invalid(f"cannot read {path}: {error.strerror}") from None
