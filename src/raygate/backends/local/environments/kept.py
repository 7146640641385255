"""A project's built environments on disk. Several processes may use them at once, and any may be killed."""

import contextlib
import fcntl
import hashlib
import os
import shutil
import stat
import time
from collections.abc import Iterator
from pathlib import Path

from raygate.backends.local.environments.installers import site_packages

_LARGE = 2**20
_WRITABLE = stat.S_IWUSR | stat.S_IWGRP | stat.S_IWOTH


class Kept:
    """One built environment: `venv`, the `source` of its editable packages, and a seal file.

    The seal is written last, and has a digest of the files' state.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.venv = folder / "venv"
        self.source = folder / "source"
        self.seal_file = folder / "seal"

    def seal(self) -> None:
        """Finish a build: drop the source unless a package points to it, make large files read-only, write the seal."""
        pointers = [path for path in site_packages(self.venv).iterdir() if path.is_file()]
        if not any(bytes(self.source) in path.read_bytes() for path in pointers):
            remove(self.source)
        for path, facts in _files(self.folder):
            if stat.S_ISREG(facts.st_mode) and facts.st_size >= _LARGE:
                Path(path).chmod(facts.st_mode & ~_WRITABLE)
        self.seal_file.write_text(self._state())

    def is_intact(self) -> bool:
        """Return whether the environment is finished, and none of its files has changed since."""
        return self.seal_file.exists() and self.seal_file.read_text() == self._state()

    def copy_to(self, target: Path) -> None:
        """Copy the environment to `target`, with the paths in its scripts rewritten.

        Large files are hard links. They are read-only, and one that is changed all the same breaks the seal.
        """
        hold_paths = (str(self.venv / "bin"), str(site_packages(self.venv)))

        def copy(source: str, destination: str) -> None:
            folder, _, name = source.rpartition("/")
            # Python replaces a .pyc file, and never writes into one.
            if name.endswith(".pyc") or os.stat(source).st_size >= _LARGE:  # noqa: PTH116
                os.link(source, destination)
                return
            shutil.copy2(source, destination)
            if folder in hold_paths and bytes(self.folder) in (text := Path(source).read_bytes()) and b"\0" not in text:
                Path(destination).write_bytes(text.replace(bytes(self.folder), bytes(target)))

        remove(target)
        shutil.copytree(self.folder, target, symlinks=True, copy_function=copy, ignore=self._not_copied)
        Kept(target).seal_file.touch()
        self.seal_file.touch()

    def _not_copied(self, folder: str, names: list[str]) -> list[str]:
        if folder.endswith("/__pycache__"):  # A compile may be writing temporary files there.
            return [name for name in names if not name.endswith(".pyc")]
        return [self.seal_file.name] if folder == str(self.folder) else []

    def _state(self) -> str:
        lines = [
            f"{path} {facts.st_size} {facts.st_mtime_ns} {facts.st_mode}"
            for path, facts in _files(self.folder)
            if "/__pycache__/" not in path and path != str(self.seal_file)
        ]
        return hashlib.sha256("\n".join(sorted(lines)).encode(errors="replace")).hexdigest()


@contextlib.contextmanager
def locked(folder: Path, how: int) -> Iterator[None]:
    """Lock a folder while the block runs, with the flock mode `how`.

    The lock file is beside the folder, so that it outlasts it.
    """
    folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    path = _lock_file(folder)
    while True:
        with path.open("a") as file:
            fcntl.flock(file, how)
            if os.fstat(file.fileno()).st_nlink:  # Otherwise the lock file was removed while we waited.
                yield
                return


def trim(folders: list[Path], room: int, unused_for: float) -> None:
    """Remove unfinished and long-unused environments, then the least recently used until the rest fit in `room`."""
    last_used = {folder: _last_used(folder) for folder in folders}
    for folder in sorted(folders, key=last_used.__getitem__, reverse=True):
        size = size_of(folder)
        if size <= room and time.time() - last_used[folder] < unused_for:
            room -= size
        else:
            with contextlib.suppress(BlockingIOError), locked(folder, fcntl.LOCK_EX | fcntl.LOCK_NB):
                if _last_used(folder) == last_used[folder]:
                    remove(folder)
                    _lock_file(folder).unlink()


def size_of(folder: Path) -> int:
    return sum(facts.st_size for _, facts in _files(folder))


def remove(folder: Path) -> None:
    """Delete a folder, even if a job has left folders in it that are not writable."""
    if folder.is_dir():
        (folder / "seal").unlink(missing_ok=True)
        for parent, names, _ in os.walk(folder):
            for path in (Path(parent, name) for name in names):
                if not path.is_symlink():
                    path.chmod(0o700)
        shutil.rmtree(folder)


def _lock_file(folder: Path) -> Path:
    return folder.with_name(f"{folder.name}.lock")


def _last_used(folder: Path) -> float:
    try:
        return Kept(folder).seal_file.stat().st_mtime
    except FileNotFoundError:
        return 0


def _files(folder: Path) -> Iterator[tuple[str, os.stat_result]]:
    for parent, _, names in os.walk(folder):
        for name in names:
            with contextlib.suppress(FileNotFoundError):
                yield (path := f"{parent}/{name}"), os.lstat(path)
