"""A wake-up that names a queue brings a pass over that queue's cohort alone."""

from functools import partial
from unittest import mock

from raygate.controllers.admission import admission
from tests.support.gateway import reaches
from tests.support.stand_in import roomy
from tests.support.waiting import until


def only_when_woken(prepare):
    prepare()
    mock.patch.multiple(admission, _INTERVAL=3600, _LONGEST_IDLE=3600).start()


def test_an_ending_frees_quota_for_its_whole_cohort_and_other_queues_keep_their_reasons(start_gateway, stand_in):
    def queue(cpus, **settings):
        return {"quota": {"default": {"cpu": cpus}}} | settings

    queues = {"lends": queue(1, cohort="lab"), "borrows": queue(0, cohort="lab"), "apart": queue(1)}
    config = roomy({"queues": queues, "projects": {"default": {"queues": list(queues)}}})
    client = start_gateway(config, prepare=partial(only_when_woken, stand_in.prepare)).client()
    lender, apart = (client.submit("hold", queue=name) for name in ("lends", "apart"))
    for job in (lender, apart):
        reaches(job, "running")
    borrower, behind = (client.submit("true", queue=name) for name in ("borrows", "apart"))
    until(lambda: all("lacks cpu" in job.info().reason for job in (borrower, behind)))

    stand_in.release(lender.id)
    reaches(borrower, "succeeded")
    assert "queue apart lacks cpu" in behind.info().reason
    stand_in.release(apart.id)
    reaches(behind, "succeeded")
