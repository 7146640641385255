"""Whether a schedule's last job really goes on.

What is stored of a job can be behind: it may have ended while the gateway was down, or its cluster silent. So before
a tick is skipped or replaces the job, the controller of one of the job's attempts is asked to look at Ray again.
"""

from raygate.domain.jobs.records import Job
from raygate.domain.schedules.records import Tick
from raygate.features.schedules import store
from raygate.store.db import signals
from raygate.store.db.database import Tx
from raygate.store.jobs import attempts, jobs

_ASKED_AT_ONCE = 5


def goes_on(tx: Tx, job: Job, tick: Tick) -> bool:
    """Return whether the job, or a member of it, is known not to have ended by the tick's time."""
    if store.has_unended_work(tx, job.seq, tick.at):
        return True
    if store.attempts_on_ray(tx, job.seq, 1) or store.has_due_work(tx, job.seq):
        return False
    # It waits for a dependency or a release, unless it has ended between those reads.
    return bool((current := jobs.get(tx, job.seq)) and not current.state.ended)


def ask(tx: Tx, job: Job, tick: Tick) -> None:
    """Ask the cluster's controller to check a few of the job's attempts on Ray. One that still runs is enough."""
    for attempt in store.attempts_on_ray(tx, job.seq, _ASKED_AT_ONCE):
        if attempt.check_for != tick.at:
            attempts.change(tx, attempt, check_for=tick.at)
        tx.notify(signals.keyed(signals.attempts_topic(attempt.cluster), attempt.job))
