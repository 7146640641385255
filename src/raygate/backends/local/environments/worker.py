"""The process that does one task on a project's environments, as the project's user.

Its first line of input is the task, as JSON. It ends, with all that it has started, when its input closes.
"""

import fcntl
import json
import os
import signal
import subprocess
import sys
import tarfile
import threading
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from raygate.backends.local.environments.installers import Failed, Installer, site_packages
from raygate.backends.local.environments.kept import Kept, locked, remove, size_of, trim
from raygate.backends.local.python_env import make_python_env

NOT_BUILT = 3
"""The exit code of a copy task that finds no intact environment to copy."""


def build(
    root: Path,
    key: str,
    installer: str,
    lines: list[str],
    settings: dict[str, Any],
    variables: dict[str, str],
    compiler: str,
    archive: tuple[int, str] | None,
) -> None:
    """Build and seal the environment `key`, unless it is intact. A failed build leaves no environment behind."""
    kept, downloads = Kept(root / "kept" / key), root / "downloads"
    with locked(downloads, fcntl.LOCK_SH), locked(kept.folder, fcntl.LOCK_EX):
        if kept.is_intact():
            return
        remove(kept.folder)
        temporary = kept.folder / "tmp"
        for folder in (kept.source, temporary):
            folder.mkdir(parents=True)
        try:
            if archive:
                _unpack(*archive, kept.source)
            make_python_env(kept.venv)
            defaults = {
                "PIP_CACHE_DIR": str(downloads / compiler / "pip"),
                "UV_CACHE_DIR": str(downloads / compiler / "uv"),
                "PIP_DISABLE_PIP_VERSION_CHECK": "1",
            }
            fixed = {
                "PATH": os.pathsep.join(filter(None, [variables.get("PATH"), os.environ["PATH"]])),
                "PYTHONPATH": "",
                "TMPDIR": str(temporary),
                "UV_LINK_MODE": "copy",  # Or a write to a linked file would reach uv's cache.
            }
            install = Installer(kept.venv, kept.source, defaults | dict(os.environ) | variables | fixed)
            if installer == "lock":
                install.lock()
            else:
                (install.pip if installer == "pip" else install.uv)(lines, settings)
            install.check_ray()
        except BaseException:
            remove(kept.folder)
            raise
        remove(temporary)
        kept.seal()


def copy(root: Path, key: str, name: str) -> None:
    """Copy the environment `key` for one attempt. Exits with NOT_BUILT if it is missing or has been changed."""
    kept = Kept(root / "kept" / key)
    with locked(kept.folder, fcntl.LOCK_SH):
        if not kept.is_intact():
            kept.seal_file.unlink(missing_ok=True)
            sys.exit(NOT_BUILT)
        kept.copy_to(root / "copies" / name)


def trim_and_compile(root: Path, key: str, size: int, unused_for: float) -> None:
    """Trim the cache to its size, and compile a new environment's bytecode. No job waits for this."""
    os.nice(19)
    kept, downloads = Kept(root / "kept" / key), root / "downloads"
    others = {lock.with_suffix("") for lock in kept.folder.parent.glob("*.lock")} - {kept.folder}
    trim(list(others), size - size_of(kept.folder), unused_for)
    if size_of(downloads) > size:
        with locked(downloads, fcntl.LOCK_EX):
            remove(downloads)
    with locked(kept.folder, fcntl.LOCK_SH):
        if kept.seal_file.exists():
            subprocess.run([sys.executable, "-Pm", "compileall", "-qq", "-x", "/tests/", site_packages(kept.venv)])


def discard(root: Path, names: list[str]) -> None:
    for name in names:
        remove(root / "copies" / name)


def _unpack(descriptor: int, name: str, folder: Path) -> None:
    """Unpack a job's working directory into `folder`.

    The gateway checked at upload that the archive has only files and folders, all within it.
    """
    with os.fdopen(descriptor, "rb") as file:
        file.seek(0)
        if not name.endswith(".zip"):
            with tarfile.open(fileobj=file) as tar:
                tar.extractall(folder)
            return
        with zipfile.ZipFile(file) as archive:
            for member in archive.infolist():
                path = Path(archive.extract(member, folder))
                if member.external_attr >> 16 & 0o100:
                    path.chmod(0o755)


def _end_with_the_gateway() -> None:
    os.read(0, 1)
    os.killpg(0, signal.SIGKILL)


def main() -> None:
    """Run the task that the first line of input describes."""
    tasks: dict[str, Callable[..., None]] = {task.__name__: task for task in (build, copy, trim_and_compile, discard)}
    arguments = json.loads(sys.stdin.readline())
    threading.Thread(target=_end_with_the_gateway, daemon=True).start()
    try:
        tasks[arguments.pop("task")](Path(arguments.pop("root")), **arguments)
    except (Failed, OSError) as error:
        sys.exit(f"error: {error}" if error.args else 1)


if __name__ == "__main__":
    main()
