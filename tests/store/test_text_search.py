import random

import pytest

from raygate.domain.jobs.records import JobFilter
from raygate.store import jobs, text_search

LETTERS = 'abAB é%_"*\\-'


def add(tx, job_id, command, program=None, project="default"):
    alike = {"user": "user", "owner": project, "queue": "default", "priority": 0, "lane": "lane"}
    empty = {"submitted": {}, "packages": {}, "sealed": None, "traceparent": None, "request_key": None}
    return jobs.add(tx, project=project, id=job_id, command=command, program=program, **alike, **empty)


def found(tx, words):
    return [job.id for job in jobs.page(tx, JobFilter(project="default", search=words), None, 1000)[0]]


@pytest.mark.parametrize("most_candidates", [3, 1000])
def test_a_search_finds_exactly_the_jobs_that_have_the_words(db, monkeypatch, most_candidates):
    monkeypatch.setattr(text_search, "MOST_CANDIDATES", most_candidates)
    chance = random.Random(0)

    def words(most):
        return "".join(chance.choices(LETTERS, k=chance.randint(1, most)))

    with db.maintenance() as tx:
        stored = [add(tx, f"job-{number}", words(30), chance.choice([None, words(8)])) for number in range(80)]
        add(tx, "theirs", stored[-1].command, project="other")
        for job in stored[:20]:
            jobs.remove(tx, job.seq)
        searches = [*(words(4) for _ in range(100)), *(job.command[1:].swapcase() for job in stored), "JOB-7", "b-1 "]
        for search in filter(None, searches):
            has = (
                job.id
                for job in reversed(stored[20:])
                if any(search.lower() in text.lower() for text in (job.id, job.command, job.program or ""))
            )
            assert found(tx, search) == list(has), search


def test_a_search_for_rare_words_does_not_read_every_job(db):
    if db.shared:
        pytest.skip("PostgreSQL has no index of the text")
    with db.maintenance() as tx:
        for number in range(500):
            add(tx, f"job-{number}", "python evaluate.py" if number == 3 else "python train.py")

        def steps(words):
            taken = []
            tx.connection.connection.driver_connection.set_progress_handler(lambda: taken.append(1), 1)
            assert found(tx, words) == ["job-3"]
            return len(taken)

        assert steps("Evaluate") < steps("Ev") / 5
