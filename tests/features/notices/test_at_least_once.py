"""No notice is lost, whatever becomes of the gateway, the receiver or the job."""

import random
from collections import defaultdict
from functools import partial

from standardwebhooks import Webhook

from raygate.features.notices import controller as notices
from tests.support.receivers import ON_LOOPBACK, retrying_quickly
from tests.support.rows import rows_of
from tests.support.stand_in import roomy
from tests.support.waiting import PATIENCE, until

KILLS = 4
JOBS_PER_KILL = 10


def test_every_ended_job_is_told_of_under_one_id_through_kills_and_failures(start_gateway, stand_in, receiver):
    chance = random.Random(1)
    gateway = start_gateway(roomy(ON_LOOPBACK), prepare=partial(retrying_quickly, stand_in.prepare))
    client = gateway.client(timeout=PATIENCE)
    webhook = Webhook(client.set_channel("ops", receiver.url).signing_secret)
    endings, doomed = {}, []

    def answer(request):
        if doomed:  # The notice has arrived, and the gateway dies before it can know.
            doomed.pop().kill()
            request.status = 204
            return None
        return chance.choice([204, 204, 204, 500, 503, None])

    receiver.answer = answer
    for kill in range(KILLS):
        for number in range(JOBS_PER_KILL):
            command, ending = [("true", "succeeded"), ("sleep 0.2; exit 1", "failed"), ("hold", "stopped")][number % 3]
            job = client.submit(command, notify="ops")
            endings[job.id] = {f"job.{ending}"}
            if ending == "stopped":
                job.stop()
        if kill % 2:
            gateway.kill()
        else:
            endings[client.submit("sleep 0.3", notify="ops").id] = {"job.succeeded"}
            doomed.append(gateway.process)
            gateway.process.join(PATIENCE)
        gateway.start()

    until(lambda: {request.json["data"]["job"] for request in receiver.taken()} == endings.keys())
    until(lambda: not client.channels()[0].pending)

    ids, types = defaultdict(set), defaultdict(set)
    for request in receiver.requests:
        notice = webhook.verify(request.body, request.headers)
        ids[notice["data"]["job"]].add(request.headers["webhook-id"])
        types[notice["data"]["job"]].add(notice["type"])
    assert types == endings
    assert {delivery.job: {delivery.id} for delivery in client.deliveries("ops")} == ids
    assert len(set.union(*ids.values())) == len(endings) < len(receiver.taken())


def without_notices(prepare):
    prepare()
    notices.run = lambda gateway: notices.Wakeup().wait()


def test_a_job_that_is_removed_before_its_notice_was_found_is_still_told_of(start_gateway, stand_in, receiver):
    config = roomy(ON_LOOPBACK | {"retention": {"events": "1ms"}})
    gateway = start_gateway(config, prepare=partial(without_notices, stand_in.prepare))
    client = gateway.client()
    client.set_channel("ops", receiver.url)
    job = client.submit("echo gone; exit 1", id="removed", notify="ops")
    job.wait()
    job.delete()
    until(lambda: not rows_of(gateway, "trash"), "a clean-up")
    gateway.kill()

    gateway.prepare = stand_in.prepare
    gateway.start()

    [request] = receiver.wait_for(1)
    assert [request.json["data"][name] for name in ("job", "cause", "lines")] == ["removed", "exit", []]


def giving_up_at_once(prepare):
    prepare()
    notices.GIVE_UP_AFTER = 0


def test_a_notice_is_given_up_in_the_end_and_its_record_expires(start_gateway, stand_in, receiver):
    receiver.answer = lambda request: 500
    gateway = start_gateway(roomy(ON_LOOPBACK), prepare=stand_in.prepare)
    client = gateway.client()
    client.set_channel("ops", receiver.url)
    client.submit("true", notify="ops")
    until(lambda: client.channels()[0].problem)
    gateway.stop()
    gateway.prepare = partial(giving_up_at_once, stand_in.prepare)
    gateway.start()
    until(lambda: [(d.state, d.problem) for d in client.deliveries("ops")] == [("failed", "it answered 500")])

    gateway.stop()
    gateway.write_config(roomy(ON_LOOPBACK | {"retention": {"events": "1ms"}}))
    gateway.start()
    until(lambda: not list(client.deliveries("ops")))
