"""Finds a cluster's processes, also after a restart of the gateway, and kills them."""

import contextlib
import os

import psutil

# Every process of a cluster inherits this variable, including what a job leaves behind with nohup.
MARKER = "RAYGATE_LOCAL_CLUSTER"


def started_at(process: psutil.Process) -> float:
    """Return when a process started, in seconds after boot, so that setting the clock does not change it."""
    return process.create_time() - psutil.boot_time()


def find(pid: int, started: float) -> psutil.Process | None:
    """Return the process with this id and start time, or None if it has ended or another now has its id."""
    with contextlib.suppress(psutil.Error):
        process = psutil.Process(pid)
        if abs(started_at(process) - started) < 2 and process.status() != psutil.STATUS_ZOMBIE:
            return process
    return None


def kill_marked(cluster: str) -> int:
    """Kill the cluster's processes and their descendants. Returns how many were still there."""
    found, parents = {}, {}
    # Not process_iter, whose results are shared between threads.
    for pid in psutil.pids():
        with contextlib.suppress(psutil.NoSuchProcess):
            process = psutil.Process(pid)
            facts = process.as_dict(["environ", "ppid", "status"])
            if (facts["environ"] or {}).get(MARKER) == cluster:
                found[pid] = process
            elif facts["status"] != psutil.STATUS_ZOMBIE:
                parents[process] = facts["ppid"]
    # A child that cleared its environment is still known by its parent.
    while children := {
        child.pid: child for child, parent in parents.items() if parent in found and child.pid not in found
    }:
        found |= children
    found.pop(os.getpid(), None)
    for process in found.values():
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    return len(found)
