"""Earlier formats kept jobs with different secrets in one lane, whose jobs are all placed as its first is."""

from sqlalchemy import update

from raygate.store.db import tables
from raygate.store.db.migrations.versions.format_3 import split_lanes_by_secrets
from raygate.store.jobs import jobs
from tests.store.rows import add_job


def test_waiting_jobs_share_a_lane_only_if_they_name_the_same_secrets(db):
    specs = [{}, {"secrets": []}, {"secrets": ["A", "B"]}, {"secrets": ["B", "A"]}, {"secrets": ["A"]}]
    with db.maintenance() as tx:
        numbers = [add_job(tx, f"job-{index}").seq for index in range(len(specs))]
        for seq, spec in zip(numbers, specs, strict=True):
            tx.execute(update(tables.jobs).filter_by(seq=seq).values(submitted=spec))
        split_lanes_by_secrets(tx.connection)
        plain, empty, both, reordered, one = (jobs.get(tx, seq).lane for seq in numbers)
    assert (plain, empty, both) == ("lane", "lane", reordered)
    assert len({plain, both, one}) == 3
