"""Walks a folder that a job may be changing, without ever leaving that folder."""

import contextlib
import errno
import os
from collections.abc import Callable, Iterable, Iterator
from typing import Self

from raygate.domain.errors import Unavailable

ABSENT = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG, errno.ENXIO)
"""The errors for an entry that has gone, or is no longer of the kind that was asked for."""


def open_folder(name: str, parent: int) -> int:
    """Open a folder within `parent`, and return its descriptor. The kernel refuses a link or a pipe unopened."""
    return os.open(name, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent)


@contextlib.contextmanager
def unless_absent() -> Iterator[None]:
    """Skip the rest of the `with` block if the file or folder that it works on has been removed or replaced."""
    try:
        yield
    except OSError as error:
        if error.errno not in ABSENT:
            raise


class Walk:
    """A depth-first walk, which descends only where `enter` is called.

    It holds one descriptor and does not recurse, so no depth is too great. shutil.rmtree and os.fwalk will not do:
    they open whatever has just taken a folder's place, and a pipe there blocks them for ever.
    """

    def __init__(self, folder: int, names: Iterable[str]) -> None:
        self.folder = os.dup(folder)
        """The descriptor of the folder that holds the latest name."""
        self.path: list[str] = []
        """The path of that folder, relative to where the walk began."""
        self._levels = [(os.fstat(folder), iter(names))]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        os.close(self.folder)

    def names(self, on_leaving: Callable[[str], None] | None = None) -> Iterator[str]:
        """Yield each entry's name. `on_leaving` gets a folder's name once the walk is back in its parent."""
        while True:
            if (name := next(self._levels[-1][1], None)) is not None:
                yield name
            elif not self.path:
                return
            else:
                left = self._leave()
                if on_leaving:
                    on_leaving(left)

    def stat(self, name: str) -> os.stat_result:
        """Return the status of an entry of the current folder, without following a link."""
        return os.stat(name, dir_fd=self.folder, follow_symlinks=False)

    def enter(self, name: str, names_in: Callable[[int], Iterable[str]] = os.listdir) -> None:
        """Descend into the subfolder `name`, so that the walk yields its entries next."""
        child = open_folder(name, self.folder)
        try:
            # Looking up "." needs the same permission as going back through ".." will.
            self._levels.append((os.stat(".", dir_fd=child), iter(names_in(child))))
            self.path.append(name)
            self.folder, child = child, self.folder
        finally:
            os.close(child)

    def _leave(self) -> str:
        """Go up to the parent folder, and return the name of the folder that was left."""
        self._levels.pop()
        with unless_absent():
            child, self.folder = self.folder, open_folder("..", self.folder)
            os.close(child)
        if not os.path.samestat(os.fstat(self.folder), self._levels[-1][0]):
            raise Unavailable("a folder of the storage was moved while the gateway was in it; try again")
        return self.path.pop()
