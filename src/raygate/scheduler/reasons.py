"""The texts that say why a job waits or was preempted.

No text names a user or a job, since projects share queues. No text changes with time alone, since each change is
stored.
"""

from raygate.scheduler.preemption import Candidate
from raygate.scheduler.quota import Amounts, QueueUsage, show

NEXT = "waiting for the jobs ahead of it to be admitted"


def shortage(present: QueueUsage, future: QueueUsage, flavor: str, need: Amounts) -> str:
    """Explain which resources a job lacks on one flavor, or that the free quota is kept for an earlier job."""
    if short := present.lacks(need):
        return "; ".join(
            f"queue {present.name} lacks {key[1]} on flavor {flavor}: needs {show(key, need[key])}, "
            f"{show(key, present.free(key))} free of {show(key, present.most(key))}"
            for key in short
        )
    return "; ".join(
        f"queue {present.name} lacks {key[1]} on flavor {flavor}: needs {show(key, need[key])}, "
        f"and the {show(key, present.free(key))} free is kept for a job ahead of it"
        for key in future.lacks(need) or need
    )


def stopping(count: int) -> str:
    """Explain that a job waits for `count` terminating jobs to end."""
    return f"waiting for {count} preempted or stopped job{'' if count == 1 else 's'} to end"


def behind(queue: str, reason: str) -> str:
    """Explain that a job waits behind another in a queue with strict order. `reason` is why the other waits."""
    return f"queue {queue} keeps strict order, and a job ahead of it waits ({reason})"


def user_limit(queue: str, cap: int) -> str:
    """Explain that a job waits because its user has the most running jobs that the queue allows."""
    return f"its user is at the limit of {cap} running job{'' if cap == 1 else 's'} in queue {queue}"


def eviction(victim: Candidate, usage: QueueUsage, priority: int, flavor: str, borrows: bool) -> str:
    """Explain why a victim was preempted: for a higher priority, for fair sharing, or to take back lent quota."""
    if victim.usage is usage:
        return f"preempted by a job of higher priority in queue {usage.name} ({priority} over {victim.priority})"
    if borrows:
        return f"preempted because queue {victim.usage.name} had more than its fair share of flavor {flavor}"
    return f"preempted because queue {usage.name} took back quota that it had lent on flavor {flavor}"
