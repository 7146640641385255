"""The CPU and memory limits that control groups, v1 or v2, put on this process."""

import math
from collections.abc import Iterator
from pathlib import Path, PurePosixPath


def cpu_limit(process: Path) -> float:
    """Return a process's CPU limit in cores, or infinity if it has none. `process` is a folder such as /proc/self."""
    limit = math.inf
    for group in _groups(process, "cpu"):
        match _words(group / "cpu.max") or _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us"):
            case [quota, period] if quota.isdecimal():  # No limit reads as "max" in v2, and as -1 in v1.
                limit = min(limit, int(quota) / int(period))
    return limit


def memory_limit(process: Path) -> float:
    """Return a process's memory limit in bytes. No limit gives infinity, or a huge number in cgroup v1."""
    files = (group / name for group in _groups(process, "memory") for name in ("memory.max", "memory.limit_in_bytes"))
    return min((int(word) for file in files for word in _words(file) if word.isdecimal()), default=math.inf)


def _groups(process: Path, controller: str) -> Iterator[Path]:
    """Yield the folders of a process's control group and of its visible ancestors, since each one's limit applies."""
    for line in _lines(process / "cgroup"):
        _, controllers, path = line.split(":", 2)
        if controllers and controller not in controllers.split(","):  # The line for v2 names no controller.
            continue
        group = PurePosixPath(path)
        for root, mount_point in _mounts(process, controller if controllers else None):
            # A container may have its own group mounted as the root.
            if group.is_relative_to(root) and ".." not in (inside := group.relative_to(root)).parts:
                yield from (Path(mount_point, folder) for folder in (inside, *inside.parents))


def _mounts(process: Path, v1_controller: str | None) -> Iterator[tuple[str, str]]:
    """Yield (root group, mount point) for each mount of a cgroup v1 controller, or with None for each v2 mount."""
    for line in _lines(process / "mountinfo"):
        mount, _, filesystem = line.partition(" - ")
        kind, *_, options = filesystem.split()
        if (kind == "cgroup" and v1_controller in options.split(",")) or (kind == "cgroup2" and not v1_controller):
            root, mount_point = mount.split()[3:5]
            yield root, mount_point


def _words(path: Path) -> list[str]:
    return " ".join(_lines(path)).split()


def _lines(path: Path) -> list[str]:
    """Return a file's lines, or none if it is missing or unreadable."""
    try:
        return path.read_text(errors="replace").splitlines()
    except OSError:
        return []
