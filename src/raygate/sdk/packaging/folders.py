"""Lists the files of a folder that belong in its package."""

import logging
import os
import stat
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from raygate.domain.environments.packages import MOST_FILES
from raygate.sdk.errors import Invalid, TooLarge
from raygate.sdk.login.gateway import home
from raygate.sdk.packaging.ignores import Patterns, Rules

_DEEPEST = 100
_logger = logging.getLogger("raygate")


@dataclass(frozen=True)
class Entry:
    """A file or an empty folder in a package."""

    name: str
    """The entry's path in the package. An empty folder's ends in a slash."""
    path: Path
    size: int = 0
    executable: bool = False


def list_folder(root: Path, excludes: Sequence[str], include: Sequence[str]) -> list[Entry]:
    """Return the entries of a folder that are sent, in a fixed order."""
    entries = []
    for entry in _Walk(root.resolve(), home().resolve(), Rules.at_top(excludes, include)).entries(root.resolve(), ""):
        entries.append(entry)
        if len(entries) > MOST_FILES:
            raise TooLarge(
                f"{root} holds more than {MOST_FILES} files (reached in {entry.name.partition('/')[0]}); "
                "list what the job does not need in .rayignore"
            )
    return entries


@dataclass(frozen=True)
class _Walk:
    root: Path
    private: Path
    """Raygate's own folder, which holds tokens."""
    rules: Rules
    linked: bool = False

    def entries(self, folder: Path, prefix: str) -> Iterator[Entry]:
        """Yield the entries to send from `folder` and below it. `prefix` is the folder's path in the package."""
        if prefix.count("/") > _DEEPEST:
            raise TooLarge(f"{self.root} has folders nested more than {_DEEPEST} deep")
        children = sorted(os.scandir(folder), key=lambda child: child.name)
        if prefix and not children and not self.rules.in_ignored:
            yield Entry(prefix, folder)
        rules = self._rules_in(folder, prefix)
        for child in children:
            is_folder = os.path.isdir(child)  # noqa: PTH112  # Unlike pathlib, this returns False for a loop of links.
            name = prefix + child.name + "/" * is_folder
            is_sent = rules.sends(name, is_link=child.is_symlink())
            if not (is_sent or (is_folder and rules.searches(name))):
                continue
            path = Path(os.path.realpath(child)) if child.is_symlink() else folder / child.name
            if problem := self._problem(child, path, folder):
                _logger.warning("leaving out %r: %s", name, problem)
            elif is_folder:
                inside = rules.inside(name) if is_sent else rules.inside_ignored()
                yield from replace(self, rules=inside, linked=self.linked or child.is_symlink()).entries(path, name)
            elif stat.S_ISREG((status := child.stat()).st_mode):
                yield Entry(name, path, status.st_size, bool(status.st_mode & stat.S_IXUSR))

    def _problem(self, child: os.DirEntry[str], target: Path, folder: Path) -> str | None:
        """Return why a file or folder must be left out of the package, or None."""
        if problem := problem_with_name(child.name):
            return problem
        if target == self.private:
            return "it holds Raygate's own tokens"
        if not child.is_symlink():
            return None
        if not target.exists():
            return "it links to nothing"
        if not target.is_relative_to(self.root):
            return f"it links outside {self.root}; copy it in, or name it in py_modules"
        if target.is_dir() and (self.linked or folder.is_relative_to(target)):
            return "it links to a folder that contains it, or lies in a linked folder"
        return None

    def _rules_in(self, folder: Path, prefix: str) -> Rules:
        def read(file: Path) -> tuple[Patterns, ...]:
            return (Patterns.parse(read_lines(file), str(file), prefix),) if file.is_file() else ()

        skip_git = os.environ.get("RAY_RUNTIME_ENV_IGNORE_GITIGNORE") == "1"
        return replace(
            self.rules,
            gitignores=() if skip_git else read(folder / ".gitignore") + self.rules.gitignores,
            rayignores=read(folder / ".rayignore") + self.rules.rayignores,
        )


def problem_with_name(name: str) -> str | None:
    """Return why Ray could not unpack a file of this name, or None if it can."""
    if "\\" in name or name != name.encode(errors="replace").decode():
        return "Ray cannot unpack a name that holds a backslash or is not UTF-8"
    return None


def read_lines(path: Path) -> list[str]:
    """Return the lines of a UTF-8 text file. Raises Invalid if it has another encoding."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeError:
        text = "\0"
    if "\0" in text:
        raise Invalid(f"{path} is not UTF-8 text; save it as UTF-8")
    return text.splitlines()
