"""Parses the lines of pip's requirements files, and finds the local paths in them."""

import posixpath
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Literal

FOLDER_VARIABLE = "RAY_RUNTIME_ENV_CREATE_WORKING_DIR"
FOLDER = f"${{{FOLDER_VARIABLE}}}"
"""Stands for the job's working directory while Ray installs."""

PathKind = Literal["requirements", "constraints", "links", "editable", "package"]

_KINDS: dict[str, PathKind] = {"r": "requirements", "c": "constraints", "f": "links", "e": "editable"}
_COMMENT = re.compile(r"(^|\s)#.*")
_OPTION = re.compile(
    r"""(?<!\S)(?:-([rcfe])\s*|--(requirement|constraint|find-links|editable)[\s=]+)("[^"]*"|'[^']*'|\S+)"""
)
_PACKAGE = re.compile(r"([\w.-]+\s*(?:\[[^]]*\])?\s*@\s*)?(.*?)(\s*;.*|\s+--.*)?")
_LOOKS_LIKE_A_PATH = re.compile(r"^(\.|file:|\$)|/|\.(whl|zip|tgz|tar\.gz|tar\.bz2|tar\.xz)(\[|$)")
_URL = re.compile(r"(?!file:)[\w+]+://|(git|hg|svn|bzr)\+")
_ROOTED = re.compile(rf"(?:file:/*)?\$(?:\{{{FOLDER_VARIABLE}\}}|{FOLDER_VARIABLE}\b)/*")
_SUFFIX = re.compile(r"(\[[^]]*\])?(#.*)?$")
_NAME = re.compile(r"[A-Za-z0-9][\w.-]*(\s*\[[^]]*\])?(?=\s*([<>=!~;@(]|--|$))")
_COMMIT = re.compile(r"\S+ @ (\w+\+[\w+]+://)(\S+)@(\w+)")


@dataclass(frozen=True)
class LocalPath:
    """A local path that a requirement names, and what it is used for."""

    kind: PathKind
    path: str | None
    """The path relative to the job's folder, which `..` may leave. None for an absolute path on the cluster."""


def logical_lines(lines: Iterable[str]) -> list[str]:
    """Return the lines without comments and blanks, and with continued lines joined."""
    text = "\n".join(_COMMENT.sub("", line) for line in "\n".join(lines).lstrip("\ufeff").splitlines()) + "\n"
    return [" ".join(line.split()) for line in text.replace("\\\n", "").split("\n") if line.strip()]


def anchor(line: str, beside: str = ".") -> tuple[str, list[LocalPath]]:
    """Rewrite a requirement line so that its relative paths start at FOLDER, and return it with the paths it names.

    As in pip, a package's path starts at the current folder. Any other path starts at `beside`, the folder of the
    requirements file.
    """
    found: list[LocalPath] = []

    def anchored(target: str, kind: PathKind, scheme: str = "") -> str:
        if _URL.match(target):
            return target
        plain = _SUFFIX.sub("", target, count=1)
        if rooted := _ROOTED.match(plain):
            path = posixpath.normpath(plain[rooted.end() :])
        elif (relative := plain.removeprefix("file:")).startswith(("/", "~", "$")):
            found.append(LocalPath(kind, None))
            return target
        else:
            path = posixpath.normpath(posixpath.join("." if kind in ("editable", "package") else beside, relative))
        found.append(LocalPath(kind, path))
        return f"{scheme}{FOLDER}/{path}{target[len(plain) :]}"

    if line.startswith("-"):
        return _replace_options(line, anchored), found
    parts = _PACKAGE.fullmatch(line)
    if parts is None or not _LOOKS_LIKE_A_PATH.search(parts[2]):
        return line, found
    name, target, rest = parts.groups("")
    moved = anchored(target, "package", "file://" if name else "")
    # After a path, uv wants a space before the markers.
    return (line if moved == target else f"{name}{moved} {rest.strip()}".strip()), found


def _replace_options(line: str, replace: Callable[[str, PathKind], str]) -> str:
    def replaced(option: re.Match[str]) -> str:
        letter = (option[1] or option[2])[0]
        target = replace(option[3].strip("\"'"), _KINDS[letter])
        return f'-{letter} "{target}"' if " " in target else f"-{letter} {target}"

    return _OPTION.sub(replaced, line)


def names_in(lines: Iterable[str]) -> list[str]:
    """List the packages that the requirement lines ask for by name, with their extras."""
    return [name[0].replace(" ", "") for line in lines if (name := _NAME.match(line))]


def pinned(lines: list[str], packages: Iterable[str]) -> list[str]:
    """Return `lines` pinned to the versions in `packages`, which an earlier job got."""
    if any("--hash" in line for line in lines):
        return lines  # They are exact already, and pip would refuse a line without a hash.
    pins = []
    for package in packages:
        if commit := _COMMIT.fullmatch(package):
            # The line itself is changed, since it may contain credentials that the record lacks.
            lines = [re.sub(rf"({re.escape(commit[2])})(@[^\s#]+)?(?=[\s#]|$)", rf"\1@{commit[3]}", x) for x in lines]
        elif not package.startswith("ray=="):  # Ray's version is always the cluster's.
            pins.append(package)
    return [*lines, *pins]
