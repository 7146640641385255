"""Names the places on the gateway's machine that jobs must not see, and those that they need."""

import contextlib
import os
import pwd
import re
import site
import stat
import sys
from collections.abc import Iterator
from pathlib import Path

from pydantic import BaseModel

from raygate.backends.local.confinement.view import real
from raygate.domain.config import Config
from raygate.domain.names import random_name

_BACKUPS = "clusters/backups"
_PUBLIC_KEYS = ("ca_file", "certificate")
_VARIABLES_THAT_NAME_SECRETS = (
    "RAYGATE_HOME",
    "KUBECONFIG",
    "PGPASSFILE",
    "PGSSLKEY",
    "AWS_SHARED_CREDENTIALS_FILE",
    "AWS_WEB_IDENTITY_TOKEN_FILE",
    "AZURE_FEDERATED_TOKEN_FILE",
    "GOOGLE_APPLICATION_CREDENTIALS",
    "GOOGLE_SERVICE_ACCOUNT",
    "CREDENTIALS_DIRECTORY",
    "SSH_AUTH_SOCK",
)
_SYSTEM_SERVICES = (
    "/run/systemd/resolve",
    "/run/resolvconf",
    "/run/NetworkManager/resolv.conf",
    "/run/nscd",
    "/run/nslcd",
    "/var/lib/sss/pipes/nss",
    "/run/nvidia",
    "/run/nvidia-persistenced",
    "/run/nvidia-fabricmanager",
    "/run/opengl-driver",
    "/run/current-system",
    "/run/media",
)
_DEVICES = ("null", "zero", "full", "random", "urandom", "tty", "infiniband")
_ACCELERATORS = ("nvidia*", "gdrdrv", "dri", "kfd", "dxg", "accel*", "neuron*", "vfio")
_DEPTH_OF_ROOTS_SECRETS = 4
_INSTALLER_SETTINGS = (".config/pip/pip.conf", ".pip/pip.conf", ".config/uv/uv.toml")
_CREDENTIALS_IN_A_URL = re.compile(rb"://[^/\s]+@")


def gateways_files(config: Config, data_dir: Path | None, config_file: Path | None) -> list[Path]:
    """Return the gateway's data folder, its configuration, and the keys and credentials that it is given."""
    named = [Path(each) for name in _VARIABLES_THAT_NAME_SECRETS for each in os.environ.get(name, "").split(os.pathsep)]
    logs = [real(Path(f"/proc/self/fd/{number}")) for number in (1, 2)]
    found = [path for path in (*named, *logs) if path.is_absolute() and path.parts[1:2] != ("dev",)]
    found += [link.readlink() for link in (data_dir.glob(f"{_BACKUPS}/*") if data_dir else ())]
    given = [*filter(None, [data_dir, config_file]), *_paths_in(config)]
    return [path.expanduser().absolute() for path in given] + list(filter(os.path.exists, found))


def note_backup(data_dir: Path, folder: Path) -> None:
    """Count a backup among the gateway's files, since it holds the keys."""
    (notes := data_dir / _BACKUPS).mkdir(parents=True, exist_ok=True)
    (notes / random_name(10)).symlink_to(real(folder))


def gateways_homes() -> list[Path]:
    """Return the home of the gateway's OS user, by its variable and by its entry."""
    homes = [Path.home()]
    with contextlib.suppress(KeyError):
        homes.append(Path(pwd.getpwuid(os.geteuid()).pw_dir))
    # A system user's home may be / or /usr/sbin, which holds nothing of its own.
    return [home for home in homes if home != Path("/") and os.path.isdir(home) and home.stat().st_uid == os.geteuid()]


def python() -> list[Path]:
    """Return the folders of the gateway's Python and of its packages."""
    folders = list(filter(os.path.isdir, [*site.getsitepackages(), site.getusersitepackages()]))
    linked = [line for folder in folders for file in Path(folder).glob("*.pth") for line in _lines(file)]
    program = Path(sys.executable)
    base = [sys.prefix, sys.base_prefix, f"{sys.prefix}/pyvenv.cfg"]
    paths = [
        *map(Path, [*base, *folders, *linked]),
        program.parent,
        real(program).parent,
        Path(__file__).parents[3],
    ]
    return [path for path in paths if path.is_absolute() and os.path.exists(path)]


def system_services() -> list[Path]:
    """Return what ordinary programs need below /run: name resolution, the user database and GPU drivers."""
    return [Path(path) for path in (*_SYSTEM_SERVICES, os.path.realpath("/etc/resolv.conf")) if os.path.exists(path)]


def devices(*, accelerators: bool) -> list[Path]:
    patterns = _DEVICES + _ACCELERATORS if accelerators else _DEVICES
    return [path for pattern in patterns for path in Path("/dev").glob(pattern)]


def roots_secrets() -> list[Path]:
    """Return what only root may read of the system's settings and state, such as /etc/shadow."""
    return [path for top in ("/etc", "/var") for path in _closed_below(top, _DEPTH_OF_ROOTS_SECRETS)]


def installer_settings(home: Path) -> list[Path]:
    """Return the files in a home that pip and uv take their settings from."""
    return [path for name in _INSTALLER_SETTINGS if os.path.isfile(path := home / name)]


def holds_credentials(file: Path) -> bool:
    with contextlib.suppress(OSError):
        return bool(_CREDENTIALS_IN_A_URL.search(file.read_bytes()))
    return False


def _paths_in(value: object) -> Iterator[Path]:
    if isinstance(value, Path):
        yield value
    elif isinstance(value, BaseModel | dict):
        for key, inner in dict(value).items():
            if not (key in _PUBLIC_KEYS and isinstance(inner, Path)):
                yield from _paths_in(inner)


def _lines(file: Path) -> list[str]:
    return file.read_text(errors="replace").splitlines()


def _closed_below(folder: str, depth: int) -> Iterator[Path]:
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            with contextlib.suppress(OSError):
                facts = entry.stat(follow_symlinks=False)
                if not facts.st_mode & stat.S_IROTH and 0 in (facts.st_uid, facts.st_gid):
                    yield Path(entry.path)
                elif depth > 1 and stat.S_ISDIR(facts.st_mode):
                    yield from _closed_below(entry.path, depth - 1)
