"""`run --stop-on-exit`: this process stops its job as it ends, and if it is killed, the gateway does."""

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

PATIENCE = "1m"
"""The job's `stop_if_unwatched`, unless it has one."""
_BEATS_PER_PATIENCE = 6
_LONGEST_STOP = 5.0  # Seconds. A CI system kills a cancelled step soon after its first signal.
_ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


@contextlib.contextmanager
def stopped_on_exit(job: "Job") -> Iterator[None]:
    """Keep a job that was just submitted alive during the block, and stop it if the block ends first."""
    assert job.last_seen
    patience, left = job.last_seen.spec["stop_if_unwatched"], threading.Event()
    # In a thread, so that a reader of the log who is slow does not cost the job its life. It has its own handle,
    # whose late answer cannot hide the job's end from this one.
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
