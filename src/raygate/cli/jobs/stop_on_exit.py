"""`run --stop-on-exit`: this process stops its job when it exits. If the process is killed, the gateway does."""

import contextlib
import copy
import signal
import sys
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING

from raygate.cli.output import remark
from raygate.domain.errors import RaygateError

if TYPE_CHECKING:
    from raygate.sdk.job import Job

UNWATCHED_TIMEOUT = "1m"
"""The job's `stop_if_unwatched`, unless it has one."""
_BEATS_PER_PATIENCE = 6
_LONGEST_STOP = 5.0  # Seconds. A CI system kills a cancelled step soon after its first signal.
_ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


@contextlib.contextmanager
def stopped_on_exit(job: "Job") -> Iterator[None]:
    """Tell the gateway that a new job is watched while the block runs, and stop the job if the block ends first."""
    assert job.last_seen
    patience, left = job.last_seen.spec["stop_if_unwatched"], threading.Event()
    # In a thread, so that a slow reader of the log does not get the job stopped. The thread has its own handle, so that
    # a late answer cannot overwrite the job's end in `last_seen`.
    asking = (copy.copy(job), patience / _BEATS_PER_PATIENCE, left)
    threading.Thread(target=_keep_asking, args=asking, daemon=True).start()
    with contextlib.ExitStack() as stack:
        for number in _ENDING_SIGNALS:
            if signal.getsignal(number) is not signal.SIG_IGN:  # As under nohup.
                stack.callback(signal.signal, number, signal.signal(number, lambda got, _: sys.exit(128 + got)))
        try:
            yield
        finally:
            left.set()
            if not job.last_seen.state.ended:
                _stop(job, patience)


def _keep_asking(job: "Job", interval: float, left: threading.Event) -> None:
    while not left.wait(interval):
        with contextlib.suppress(RaygateError):
            job.info()


def _stop(job: "Job", patience: float) -> None:
    from raygate.domain.quantities import format_duration

    told = threading.Event()

    def tell() -> None:
        with contextlib.suppress(RaygateError):
            job.stop()
            told.set()

    (telling := threading.Thread(target=tell, daemon=True)).start()
    telling.join(_LONGEST_STOP)
    if told.is_set():
        remark(f"told job {job.id} to stop")
    else:
        remark(f"could not tell job {job.id} to stop; the gateway stops it after {format_duration(patience)} unwatched")
