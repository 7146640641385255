"""What this machine has."""

import os
import sys
from pathlib import Path

import psutil

from raygate.domain.config import Machine


def this_machine() -> Machine:
    cpus = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        gpus = [index for index in visible.split(",") if index and index != "-1"]
    else:
        gpus = [str(index) for index, _ in enumerate(Path("/dev").glob("nvidia[0-9]*"))]
    python = f"{sys.version_info.major}.{sys.version_info.minor}"
    return Machine(cpu=cpus, memory=psutil.virtual_memory().total, gpus=tuple(gpus), python=python)
