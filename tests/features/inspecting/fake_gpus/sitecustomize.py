"""Puts two GPUs in the place of NVIDIA's library, so that Ray's own code reports on them.

A process uses device N by writing "PID PERCENT" to the file N in the folder that FAKE_GPUS names.
"""

import os
import sys
import types
from pathlib import Path
from types import SimpleNamespace

GI = 2**30


class NVMLError(Exception):
    pass


def _user(device):
    path = Path(os.environ["FAKE_GPUS"], str(device))
    return [int(word) for word in path.read_text().split()] if path.exists() else []


def _unsupported(*_):
    raise NVMLError


def _missing(name):
    if name.startswith("nvml"):
        return _unsupported
    raise AttributeError(name)


library = sys.modules["ray._private.thirdparty.pynvml"] = types.ModuleType("pynvml")
vars(library).update(
    __getattr__=_missing,
    NVMLError=NVMLError,
    nvmlInit=lambda: None,
    nvmlShutdown=lambda: None,
    nvmlSystemGetDriverVersion=lambda: "550.54",
    nvmlDeviceGetCount=lambda: 2,
    nvmlDeviceGetHandleByIndex=lambda device: device,
    nvmlDeviceGetName=lambda device: "NVIDIA A100",
    nvmlDeviceGetUUID=lambda device: f"GPU-{device}",
    nvmlDeviceGetMemoryInfo=lambda device: SimpleNamespace(used=2 * GI if _user(device) else 0, total=40 * GI),
    nvmlDeviceGetUtilizationRates=lambda device: SimpleNamespace(gpu=sum(_user(device)[1:])),
    nvmlDeviceGetComputeRunningProcesses=lambda device: [
        SimpleNamespace(pid=pid, usedGpuMemory=2 * GI) for pid in _user(device)[:1]
    ],
    nvmlDeviceGetGraphicsRunningProcesses=lambda device: [],
)
