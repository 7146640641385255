"""The positions that the store counts are the order in which the scheduler admits."""

import random
import time

from sqlalchemy import update

from raygate.domain.config import Queue
from raygate.scheduler.admission import schedule
from raygate.scheduler.snapshot import Lane, Snapshot, User
from raygate.services.capacity import snapshots
from raygate.store.db import tables
from raygate.store.jobs import attempts, jobs, kept_clusters, positions, waiting
from tests.store.rows import add_job

JOBS = 12


def fill(tx, queue, chance, now):
    """Store jobs of three users. The older ones starve, and some have been admitted."""
    starving, queued = chance.randrange(JOBS), []
    for number, admitted_at in enumerate(chance.sample(range(1, 100), JOBS)):
        seq = add_job(tx, f"{queue}-{number}").seq
        alike = {"queue": queue, "user": chance.choice("abc"), "priority": chance.choice([0, 0, 0, 0, 1, 2])}
        row = alike | {"lane": f"{alike} {chance.randrange(2)}", "created_at": now - 3600 * (number < starving)}
        fate = chance.choice(["waits"] * 6 + ["runs", "runs", "backfilled", "ended", "kept"])
        if fate == "waits":
            queued.append(seq)
        else:
            ended_at = now if fate in ("ended", "kept") else None
            row |= {"state": "failed" if ended_at else "running", "ended_at": ended_at}
            times = {"admitted_at": admitted_at, "ended_at": ended_at, "backfilled": fate == "backfilled" or None}
            where = {"project": "default", "flavor": "default", "cluster": "one", "charge": {}}
            attempts.add(tx, job=seq, number=1, submission_id=str(seq), **alike, **times, **where)
        if fate == "kept":
            kept_clusters.add(tx, kept_clusters.KeptCluster(seq, 1, now + 60, None))
        tx.execute(update(tables.jobs).filter_by(seq=seq).values(row))
    return [jobs.get(tx, seq) for seq in queued]


def admitted_in_order(tx, queues, queued, now):
    lanes = [
        Lane(
            key=key,
            queue=job.queue,
            user=User(job.project, job.user),
            priority=job.priority,
            charges={"default": {}},
            jobs=waiting.behind(tx, key, 0, now, JOBS),
        )
        for key, job in {job.lane: job for job in queued}.items()
    ]
    turns = {(lane.queue, lane.user): attempts.last_turn(tx, lane.queue, *lane.user) for lane in lanes}
    turns = {key: at for key, at in turns.items() if at}
    snapshot = Snapshot(queues=queues, lanes=lanes, running=snapshots.running(tx, queues), last_turns=turns)
    return [admission.job for admission in schedule(snapshot, now, JOBS).admissions]


def test_positions_agree_with_the_scheduler(db):
    chance, now, changed_by_starving = random.Random(0), time.time(), 0
    with db.maintenance() as tx:
        for name in map(str, range(80)):
            queues = {name: Queue(quota={"default": {}})}
            queued = fill(tx, name, chance, now)
            order = admitted_in_order(tx, queues, queued, now)
            assert positions.of(tx, queues, queued) == {seq: place for place, seq in enumerate(order, 1)}, name
            assert positions.first(tx, queues, name, None, JOBS) == order, name
            patient = {name: Queue(quota={"default": {}}, starvation_timeout=86400)}
            changed_by_starving += admitted_in_order(tx, patient, queued, now) != order
    assert changed_by_starving >= 5
