"""Finding the jobs at a gate."""

from raygate.domain.jobs import gating
from raygate.domain.jobs.gates import Gate
from raygate.store.jobs import jobs, waiting
from tests.store.rows import add_job


def test_a_reason_that_looks_like_a_gate_is_not_taken_for_one(db):
    with db.maintenance() as tx:
        held, building = (
            jobs.apply(tx, job := add_job(tx, gate), gating.gate(job, {gate: 'x", "build": "y'}))
            for gate in ("hold", "build")
        )
        assert (waiting.at_gate(tx, Gate.HOLD), waiting.at_gate(tx, Gate.BUILD)) == ([held.seq], [building.seq])
        assert not waiting.any_in_line(tx, building.created_at + 1)
        assert waiting.count_by_queue(tx) == {"default": 1}
