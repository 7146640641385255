"""Notices and usage on two replicas."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

from tests.support.receivers import ON_LOOPBACK, Receiver
from tests.support.stand_in import roomy
from tests.support.usage import add_to_ledger
from tests.support.waiting import until


def test_another_replica_sends_what_a_killed_one_owed(start_gateway, start_replica, stand_in):
    first = start_gateway(roomy(ON_LOOPBACK), storage="production", prepare=stand_in.prepare)
    with closing(Receiver(lambda request: 503)) as receiver:
        first.client().set_channel("ops", receiver.url)
        first.client().submit("echo early", id="early", notify="ops")
        until(lambda: receiver.requests)
        other = start_replica(first)
        first.kill()
        receiver.answer = lambda request: 204
        other.client().submit("echo late", id="late", notify="ops")
        until(lambda: [delivery.state for delivery in other.client().deliveries("ops")] == ["delivered"] * 2)
    seen = {(request.headers["webhook-id"], *request.json["data"]["lines"]) for request in receiver.requests}
    assert seen == {(delivery.id, delivery.job) for delivery in other.client().deliveries("ops")}


def test_replicas_that_sum_up_at_once_count_each_attempt_once(start_gateway, start_replica):
    first = start_gateway(storage="production")
    clients = [first.client(), start_replica(first).client()] * 2
    add_to_ledger(first, *({"user": f"user-{n % 7}", "admitted_at": 0, "ended_at": 3600} for n in range(3000)))
    with ThreadPoolExecutor(len(clients)) as threads:
        reports = list(threads.map(lambda client: client.usage(since="1970-01"), clients))
    assert {(report.total.attempts, report.total.cpu_hours, len(report.rows)) for report in reports} == {
        (3000, 3000, 7)
    }
