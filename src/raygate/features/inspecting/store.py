"""What `diff` needs beyond a job's own row: its last success, and its cluster once that has gone."""

from sqlalchemy import select
from sqlalchemy.dialects import postgresql, sqlite

from raygate.domain.capacity.clusters import Cluster
from raygate.domain.jobs.records import Job
from raygate.domain.quantities import format_resources
from raygate.domain.states import JobState
from raygate.features.schedules import store as schedules
from raygate.store.db.database import Tx
from raygate.store.db.tables import job_values, jobs
from raygate.store.jobs.jobs import by_id, get, read_all

_SEARCHED = 10_000
# Built once, since every attempt's end runs it.
_RECORD = {
    name: insert.on_conflict_do_update(index_elements=["job"], set_={"cluster": insert.excluded.cluster})
    for name, insert in (("sqlite", sqlite.insert(job_values)), ("postgresql", postgresql.insert(job_values)))
}


def last_success(tx: Tx, job: Job) -> Job | None:
    """The latest earlier job that succeeded: of the same schedule, or else program in any version, or command."""
    if (seq := schedules.last_success_before(tx, job.root or job.seq)) and (scheduled := get(tx, seq)):
        root = get(tx, job.root) if job.root else job
        # For a member of a group, the member in the same place.
        if root and (alike_job := by_id(tx, job.project, scheduled.id + job.id.removeprefix(root.id))):
            return alike_job
    earlier = (jobs.c.project == job.project, jobs.c.state == JobState.SUCCEEDED, jobs.c.seq < job.seq)
    recent = select(jobs.c.seq, jobs.c.program, jobs.c.command).where(*earlier)
    found = recent.order_by(jobs.c.seq.desc()).limit(_SEARCHED).subquery()
    if job.program:
        alike = found.c.program.startswith(job.program.rpartition("@")[0] + "@", autoescape=True)
    else:
        alike = found.c.command == job.command
    seq = tx.execute(select(found.c.seq).where(alike).order_by(found.c.seq.desc()).limit(1)).scalar()
    return None if seq is None else get(tx, seq)


def members_of(tx: Tx, group: Job, limit: int) -> list[Job]:
    query = select(jobs).where(jobs.c.parent == group.seq).order_by(jobs.c.array_index, jobs.c.seq).limit(limit)
    return read_all(tx.execute(query))


def facts_of(cluster: Cluster) -> dict[str, str]:
    spec = cluster.spec
    workers = "; ".join(f"{group.replicas} of {format_resources(group.resources)}" for group in spec.workers)
    facts = {
        "back end": spec.backend,
        "ran with profile": spec.profile,
        "ran on image": spec.image,
        "Ray": cluster.ray_version,
        "head node": spec.head and format_resources(spec.head),
        "worker nodes": workers,
    }
    return {name: value for name, value in facts.items() if isinstance(value, str) and value}


def record_cluster(tx: Tx, seq: int, cluster: Cluster) -> None:
    tx.execute(_RECORD[tx.connection.dialect.name], {"job": seq, "cluster": facts_of(cluster)})


def cluster_of(tx: Tx, seq: int) -> dict[str, str]:
    """The facts of the cluster on which the job's last ended attempt ran."""
    return tx.execute(select(job_values.c.cluster).where(job_values.c.job == seq)).scalar() or {}
