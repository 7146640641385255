"""Detects the resources of this machine that this process may use."""

import functools
import os
import shutil
import subprocess
import sys
from pathlib import Path

import psutil

from raygate.backends.local import cgroups
from raygate.domain.capacity.backend_config import Machine
from raygate.domain.names import EMBEDDED_VARIABLE

_PROCESS = Path("/proc/self")
_DEVICES = Path("/dev")
_WSL_PROGRAMS = "/usr/lib/wsl/lib"


def this_machine() -> Machine:
    """Return the CPUs, memory, GPUs and Python that this process may use, within its control group's limits."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    return Machine(
        # Ray counts whole CPUs, and a job books one unless it says otherwise.
        cpu=max(1, int(min(cores, cgroups.cpu_limit(_PROCESS)))),
        memory=int(min(psutil.virtual_memory().total, cgroups.memory_limit(_PROCESS))),
        gpus=_gpus(),
        python=f"{sys.version_info.major}.{sys.version_info.minor}",
        embedded=EMBEDDED_VARIABLE in os.environ,
    )


def _gpus() -> tuple[str, ...]:
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return tuple(index for index in visible.split(",") if index and index != "-1")
    count = _count_wsl_gpus() if (_DEVICES / "dxg").exists() else len(list(_DEVICES.glob("nvidia[0-9]*")))
    return tuple(map(str, range(count)))


@functools.cache
def _count_wsl_gpus() -> int:
    """Count NVIDIA GPUs under WSL2 with nvidia-smi, since WSL2 has one device file for all GPUs of every make."""
    program = shutil.which("nvidia-smi", path=os.pathsep.join([*os.get_exec_path(), _WSL_PROGRAMS]))
    listing = subprocess.run([program, "--list-gpus"], capture_output=True, text=True).stdout if program else ""
    return sum(line.startswith("GPU ") for line in listing.splitlines())
