"""Works out the mounts by which a confined command sees the machine."""

import os
import re
import stat
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from raygate.backends.local.confinement.jail.files import HIDE, LINK, READ, SCRATCH, WRITE, Mount

TEMP = Path("/tmp")
_OPEN_TO_ALL = stat.S_IROTH
_NOT_SHOWN = re.compile(r"\.|ray$|raygate-[a-z0-9]{10}$")


@dataclass(frozen=True, kw_only=True)
class View:
    """The machine, read-only, but for these paths. Where one lies within another, the inner one decides."""

    hidden: list[Path] = field(default_factory=list)
    readable: list[Path] = field(default_factory=list)
    writable: list[Path] = field(default_factory=list)
    """Each is made if it is missing."""
    scratch: list[Path] = field(default_factory=list)
    """Each is replaced by an empty folder in memory."""
    links: dict[Path, Path] = field(default_factory=dict)
    """Symbolic links to make in hidden folders, with their targets."""
    temp: Path | None = None
    """The folder that takes the place of /tmp; one in memory by default."""

    def mounts(self) -> list[Mount]:
        """Return the mounts in the order in which they must be made."""
        hidden = {*map(real, self.hidden), *(real(path.parent) / path.name for path in self.hidden)}
        rules = dict.fromkeys(_open_entries(real(TEMP)), READ)
        rules |= dict.fromkeys(hidden, HIDE)
        for kind, paths in ((READ, self.readable), (WRITE, self.writable), (SCRATCH, [*self.scratch, TEMP])):
            rules |= dict.fromkeys(map(real, paths), kind)
        links = {path: real(path) for path in (*self.readable, *self.writable) if real(path) != path} | self.links
        for path in sorted(hidden, key=lambda path: len(path.parts)):
            if rules.get(path) == HIDE and (os.path.islink(path) or not os.path.isdir(path)):
                links |= _hide_by_its_folder(path, rules, hidden)
        mounts: list[Mount] = [
            (WRITE, str(path), str(real(self.temp)))
            if self.temp and path == real(TEMP)
            else (kind, str(path), str(path))
            for path, kind in sorted(rules.items(), key=lambda rule: rule[0].parts)
            if kind != HIDE or _is_in_sight(path.parent, rules)
        ]
        return mounts + [(LINK, str(path), str(target)) for path, target in links.items()]


def real(path: Path) -> Path:
    return Path(os.path.realpath(path))


def _hide_by_its_folder(file: Path, rules: dict[Path, str], hidden: set[Path]) -> dict[Path, Path]:
    """Hide a file's folder, and show the rest of what that holds now. Return the links among that rest.

    A mount over the file itself would fall off when an editor replaces the file.
    """
    folder = next(parent for parent in file.parents if os.path.isdir(parent))
    if folder == Path("/"):
        if os.path.exists(file):
            return {}
    elif _is_in_sight(folder, rules) and rules.get(folder) != WRITE:
        rules[folder] = HIDE
        names = {file.relative_to(folder).parts[0]}
        names |= {path.name for path in hidden if path.parent == folder and not os.path.isdir(path)}
        with_editors_copies = re.compile(rf"[.#]*({'|'.join(map(re.escape, names))})($|[-.~#])")
        others = [path for path in _entries(folder) if not with_editors_copies.match(path.name)]
        rules.update({path: READ for path in others if path not in rules and not os.path.islink(path)})
        del rules[file]
        return {path: path.readlink() for path in others if os.path.islink(path) and path not in hidden}
    del rules[file]
    return {}


def _is_in_sight(folder: Path, rules: dict[Path, str]) -> bool:
    return next((rules[path] for path in (folder, *folder.parents) if path in rules), READ) in (READ, WRITE)


def _open_entries(temp: Path) -> Iterable[Path]:
    """Yield the files and folders that every user may read there. Those of other Ray clusters are left out."""
    for path in _entries(temp):
        try:
            mode = path.lstat().st_mode
        except OSError:
            continue
        is_plain = stat.S_ISDIR(mode) or stat.S_ISREG(mode)
        if is_plain and mode & _OPEN_TO_ALL and not _NOT_SHOWN.match(path.name):
            yield path


def _entries(folder: Path) -> list[Path]:
    try:
        return list(folder.iterdir())
    except OSError:
        return []
