"""Knowing a cluster's processes again, and ending all of them."""

import contextlib
import os

import psutil

# Every process of a cluster inherits this variable, including what a job leaves behind with nohup.
MARKER = "RAYGATE_LOCAL_CLUSTER"


def started_at(process: psutil.Process) -> float:
    """Seconds after boot, so that setting the clock does not change it."""
    return process.create_time() - psutil.boot_time()


def find(pid: int, started: float) -> psutil.Process | None:
    """The process, unless it has ended or its id now belongs to another."""
    with contextlib.suppress(psutil.Error):
        process = psutil.Process(pid)
        if abs(started_at(process) - started) < 2 and process.status() != psutil.STATUS_ZOMBIE:
            return process
    return None


def kill_marked(cluster: str) -> int:
    """Kill the cluster's processes and their descendants. Returns how many were still there."""
    found = {
        process.pid: process
        for process in psutil.process_iter(["environ"])
        if (process.info["environ"] or {}).get(MARKER) == cluster
    }
    # A child that cleared its environment is still known by its parent.
    parents = {process: process.info["ppid"] for process in psutil.process_iter(["ppid", "status"])}
    while children := {
        process.pid: process
        for process, parent in parents.items()
        if parent in found and process.pid not in found and process.info["status"] != psutil.STATUS_ZOMBIE
    }:
        found |= children
    found.pop(os.getpid(), None)
    for process in found.values():
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    return len(found)
