import os
import time

import psutil

PATIENCE = float(os.environ.get("RAYGATE_TEST_PATIENCE") or 180)


def until(check, what=None, patience=PATIENCE):
    """The first true result of `check`. The patience only bounds a failure; no test measures time."""
    deadline, pause = time.monotonic() + patience, 0.01
    while not (result := check()):
        assert time.monotonic() < deadline, f"gave up waiting for {what() if callable(what) else what or check}"
        time.sleep(pause)
        pause = min(pause * 1.5, 0.2)
    return result


def is_running(pid):
    """A container's first process may never reap the dead."""
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
