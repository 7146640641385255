"""Deciding which notices are owed. Each is stored in the transaction that finds it, and sent later."""

import functools
import hashlib
import time
from collections.abc import Iterable

from raygate.domain.config import Config
from raygate.domain.errors import Invalid, unknown
from raygate.domain.notices.notice import Notice
from raygate.domain.notices.subscriptions import BUDGET, channel_names, subscribed
from raygate.services.gateway import Gateway
from raygate.store import channels, deliveries, events
from raygate.store.database import Tx
from raygate.store.events import EventRow

_LONGEST_REASON = 2000


def check_channels(tx: Tx, project: str, notify: Iterable[str]) -> None:
    """Refuse a job that names a channel which its project lacks."""
    if names := channel_names(notify):
        known = channels.of_project(tx, project)
        for name in names:
            if name not in known:
                raise Invalid(f"notify: {unknown('channel', name, known)} (an admin can `raygate channel set` it)")


def add_job_notices(tx: Tx, gateway: Gateway) -> bool:
    """Turn a batch of the events that the channels have not seen into deliveries. Returns whether more may wait."""
    channels.lock(tx)
    position = channels.lowest_position(tx)
    batch = [] if position is None else events.after(tx, None, position, events.BATCH)
    channels_of = functools.cache(functools.partial(channels.of_project, tx))
    for event in (event for event in batch if event.notify is not None):
        for name in subscribed(event.notify or _defaults(gateway.config, event.project), event.type):
            channel = channels_of(event.project).get(name)
            if channel and channel.position < event.position:
                deliveries.add(tx, channel.id, _job_notice(gateway, name, event))
    if batch:
        channels.advance(tx, batch[-1].position)
    return len(batch) == events.BATCH


def add_budget_notice(tx: Tx, gateway: Gateway, project: str, message: str) -> None:
    known, now = channels.of_project(tx, project), time.time()
    for name in subscribed(_defaults(gateway.config, project), BUDGET):
        if name in known:
            notice_id = make_id(gateway, project, name, now)
            notice = Notice(id=notice_id, type="project.budget", at=now, project=project, reason=message)
            deliveries.add(tx, known[name].id, notice)


def make_id(gateway: Gateway, *facts: object) -> str:
    """The same facts give the same id, also after a backup is restored."""
    return f"msg_{hashlib.sha256(repr((gateway.id, *facts)).encode()).hexdigest()[:28]}"


def _defaults(config: Config, project: str) -> list[str]:
    return config.projects[project].notify if project in config.projects else []


def _job_notice(gateway: Gateway, channel: str, event: EventRow) -> Notice:
    return Notice(
        id=make_id(gateway, channel, event.job, event.type, event.at),
        type=f"job.{event.type}",
        at=event.at,
        project=event.project,
        reason=event.message[:_LONGEST_REASON],
        job=event.job_id,
        seq=event.job,
        user=event.user,
        attempt=event.attempt,
        cause=event.cause and event.cause.value,
    )
