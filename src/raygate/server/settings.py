"""The configuration file, the stored configuration and the key file, read at start and again whenever they change."""

import asyncio
import contextlib
import logging
import secrets
from collections.abc import Iterator
from pathlib import Path

from raygate.backends.local.config import LocalConfig
from raygate.backends.local.confinement.checks import check_confinement
from raygate.backends.local.machine import this_machine
from raygate.blobs.disk import write_durably
from raygate.domain.config import Config
from raygate.domain.configuration.loading import load_config
from raygate.domain.errors import Invalid, RaygateError, Unavailable
from raygate.domain.yaml_files import load_mapping
from raygate.secret_files import read_secret
from raygate.services import configuration, missing_features
from raygate.services.gateway import Gateway, Settings
from raygate.services.vault import Vault
from raygate.store.access import configs
from raygate.store.db import identity, leases, signals
from raygate.store.db.database import Database, Tx

log = logging.getLogger(__name__)

_WATCH_INTERVAL = 0.5


def read_config(path: Path | None, data_dir: Path | None = None) -> Config:
    """Read a configuration. With the data folder of the server that will run on it, also check its paths."""
    if path is None:
        return load_config({}, this_machine())
    config = load_config(load_mapping(_content(path), str(path)), this_machine(), str(path))
    if data_dir:
        check_confinement(config, data_dir, path)
    return config


def key_file(config: Config, data_dir: Path) -> Path:
    """Return the path of the encryption key: server.key_file, or else secret-key in the data folder."""
    return config.server.key_file or data_dir / "secret-key"


async def open_vault(db: Database, path: Path) -> Vault:
    """Load the encryption keys from the key file, which is created first for a new database.

    Raises Invalid if the file cannot be read, or lacks the key of an existing database.
    """
    known = await db.read(identity.get)
    if known is None and not path.exists():  # noqa: ASYNC240
        write_durably(path, f"{secrets.token_urlsafe(32)}\n".encode())
    try:
        vault = Vault(read_secret(path).split())
    except OSError as error:
        raise Invalid(f"cannot read the key file {path}: {error.strerror}; the database needs its own key") from None
    if known and not vault.opens(known[1]):
        raise Invalid(f"{path} lacks the key with which the database is encrypted; put that key back in it")
    return vault


async def report_confinement(gateway: Gateway) -> None:
    """Log each local back end that does not confine its jobs, or cannot."""
    for name, backend in gateway.config.backends.items():
        if isinstance(backend, LocalConfig) and not backend.confine:
            log.warning("back end %s has `confine: false`, so its jobs reach all that their OS user can", name)
        elif local := gateway.backends.local(name):
            try:
                await asyncio.to_thread(local.check_confinement)
            except Unavailable as error:
                log.warning("jobs that back end %s must confine will wait: %s", name, error)


async def first_settings(db: Database, file: Config, vault: Vault) -> Settings:
    """Return the settings to start with: the file, combined with the stored configuration.

    If those do not fit together, the file alone is used, so that the server runs and another can be applied.
    """
    version = await db.read(configs.last_version)
    try:
        return Settings(await db.read(configuration.in_force, file, vault, version), vault, file, version)
    except Invalid as error:
        log.error("starting with the file alone: %s", error)
        return Settings(file, vault, file, version, problem=str(error))


async def watch(gateway: Gateway, config_file: Path | None) -> None:
    """Reload the settings whenever the configuration file, the key file or the stored configuration changes."""
    settings, keys = gateway.settings, key_file(gateway.config, gateway.data_dir)
    loaded, previous, version = None, _contents(config_file, keys), settings.version
    with gateway.db.signals.listen(signals.CONFIG) as applied:
        while True:
            woken = await applied.wait(_WATCH_INTERVAL)
            current = _contents(config_file, keys)
            # The same content twice in a row, so that a file is not read while an editor is writing it.
            file_changed, previous = current == previous != loaded, current
            with contextlib.suppress(Unavailable):
                if woken or gateway.db.shared or version != settings.version:
                    version, settings.others_problem = await gateway.db.read(_stored_state)
                if file_changed or version != settings.version:
                    await _reload(gateway, config_file, keys, version)
                    loaded = current if file_changed else loaded


def _stored_state(tx: Tx) -> tuple[int, str | None]:
    return configs.last_version(tx), next(filter(None, (each.config_problem for each in leases.members(tx))), None)


def _contents(*paths: Path | None) -> list[bytes]:
    contents = []
    for path in filter(None, paths):
        with contextlib.suppress(OSError):
            contents.append(path.read_bytes())
    return contents


async def _reload(gateway: Gateway, config_file: Path | None, keys: Path, version: int) -> None:
    """Load the files and the stored version anew.

    If a file is wrong, the last good one is used, and the problem logged.
    """
    settings, problems = gateway.settings, list[str]()
    before = (settings.config, settings.vault.key_id)
    with _refusals(problems):
        file, vault = _read_again(config_file, gateway.data_dir, settings.file), await open_vault(gateway.db, keys)
        settings.config = await _load(gateway, file, vault, version)
        settings.file, settings.vault = file, vault
    if problems:
        with _refusals(problems):
            settings.config = await _load(gateway, settings.file, settings.vault, version)
        log.error("the change is refused, and the old settings stay: %s", problems[0])
    settings.version, settings.problem = version, next(iter(problems), None)
    if settings.config == before[0]:
        settings.config = before[0]  # Keep the same object, so that caches keyed on it stay valid.
    if (settings.config, settings.vault.key_id) != before:
        await report_confinement(gateway)
        if local := next(filter(None, map(gateway.backends.local, settings.config.backends)), None):
            await asyncio.to_thread(local.hide_additions, before[0], settings.config)
        gateway.db.notify([signals.ADMISSION, signals.CLEANUP])
        log.info("the configuration is reloaded")


async def _load(gateway: Gateway, file: Config, vault: Vault, version: int) -> Config:
    config = await gateway.db.read(configuration.in_force, file, vault, version)
    missing_features.check_config(gateway.features, config)
    return config


@contextlib.contextmanager
def _refusals(problems: list[str]) -> Iterator[None]:
    try:
        yield
    except Unavailable:
        raise
    except RaygateError as error:
        problems.append(str(error))


def _read_again(config_file: Path | None, data_dir: Path, before: Config) -> Config:
    config = read_config(config_file, data_dir)
    # An empty file is far more likely a failed save than meant to drop every queue and project.
    if config_file and not _content(config_file).strip() and config != before:
        raise Invalid(f"{config_file} is empty; to go back to the defaults, write {{}} in it")
    if config.server != before.server:
        log.warning("changes to the server section take effect at the next start")
    return config.model_copy(update={"server": before.server})


def _content(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise Invalid(f"cannot read {path}: {error.strerror}") from None
