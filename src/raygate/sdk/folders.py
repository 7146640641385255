"""Which of a folder's files belong in its package."""

import logging
import os
import stat
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from pathspec import GitIgnoreSpec

from raygate.sdk.errors import Invalid, TooLarge
from raygate.sdk.gateway import home

_RAY_EXCLUDES = ".git,.venv,venv,__pycache__"
MOST_FILES = 100_000
_DEEPEST = 100
_logger = logging.getLogger("raygate")


@dataclass(frozen=True)
class Entry:
    name: str
    """Its path in the package. An empty folder's ends in a slash."""
    path: Path
    size: int = 0
    executable: bool = False


def list_folder(root: Path, excludes: Sequence[str]) -> list[Entry]:
    """In a fixed order, without what `excludes`, Ray's default excludes, .gitignore or .rayignore leave out."""
    defaults = os.environ.get("RAY_OVERRIDE_RUNTIME_ENV_DEFAULT_EXCLUDES", _RAY_EXCLUDES).split(",")
    patterns = _patterns([*(name.strip() for name in defaults), *excludes], "excludes")
    entries = []
    for entry in _Walk(root.resolve(), home().resolve(), {"excludes": (("", patterns),)}).entries(root.resolve(), ""):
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
    rules: dict[str, tuple[tuple[str, GitIgnoreSpec], ...]]
    """For each kind of rule: the folders above that have some, nearest first, with their patterns."""
    linked: bool = False

    def entries(self, folder: Path, prefix: str) -> Iterator[Entry]:
        if prefix.count("/") > _DEEPEST:
            raise TooLarge(f"{self.root} has folders nested more than {_DEEPEST} deep")
        children = sorted(os.scandir(folder), key=lambda child: child.name)
        if prefix and not children:
            yield Entry(prefix, folder)
        walk = self._with_rules_in(folder, prefix)
        for child in children:
            is_folder = os.path.isdir(child)  # noqa: PTH112 - unlike the others, it takes a loop of links as "no"
            name, path = prefix + child.name + "/" * is_folder, Path(child.path)
            # Git takes a link for a file, and Ray for what it points to; a pattern for either leaves it out.
            if walk._ignores(name) or (child.is_symlink() and walk._ignores(name.rstrip("/"))):
                continue
            path = Path(os.path.realpath(path)) if child.is_symlink() else path
            if problem := self._problem(child, path, folder):
                _logger.warning("leaving out %r: %s", name, problem)
            elif is_folder:
                yield from replace(walk, linked=self.linked or child.is_symlink()).entries(path, name)
            elif stat.S_ISREG((status := child.stat()).st_mode):
                yield Entry(name, path, status.st_size, bool(status.st_mode & stat.S_IXUSR))

    def _problem(self, child: os.DirEntry[str], target: Path, folder: Path) -> str | None:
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

    def _with_rules_in(self, folder: Path, prefix: str) -> "_Walk":
        rules = dict(self.rules)
        skip_git = os.environ.get("RAY_RUNTIME_ENV_IGNORE_GITIGNORE") == "1"
        for kind in [".rayignore"] if skip_git else [".gitignore", ".rayignore"]:
            if (file := folder / kind).is_file():
                rules[kind] = ((prefix, _patterns(read_lines(file), str(file))), *rules.get(kind, ()))
        return replace(self, rules=rules)

    def _ignores(self, name: str) -> bool:
        """As in Git, the nearest file with a matching pattern decides. As in Ray, no kind overrules another."""
        for chain in self.rules.values():
            verdicts = (patterns.check_file(name.removeprefix(prefix)).include for prefix, patterns in chain)
            if next((verdict for verdict in verdicts if verdict is not None), False):
                return True
        return False


def problem_with_name(name: str) -> str | None:
    if "\\" in name or name != name.encode(errors="replace").decode():
        return "Ray cannot unpack a name that holds a backslash or is not UTF-8"
    return None


def read_lines(path: Path) -> list[str]:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeError:
        text = "\0"
    if "\0" in text:
        raise Invalid(f"{path} is not UTF-8 text; save it as UTF-8")
    return text.splitlines()


def _patterns(lines: Sequence[str], source: str) -> GitIgnoreSpec:
    try:
        return GitIgnoreSpec.from_lines(lines, backend="simple")
    except ValueError as error:
        raise Invalid(f"{source}: {error}") from None
