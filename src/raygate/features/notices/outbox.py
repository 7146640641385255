"""Decides which notices to send. Each comes from an event, is stored as a delivery, and is sent later."""

import functools
import hashlib
from collections.abc import Container

from raygate.domain.config import Config
from raygate.domain.errors import Invalid, unknown
from raygate.domain.events import JOB
from raygate.domain.notices.notice import Notice
from raygate.domain.notices.subscriptions import channel_names, subscribed
from raygate.features.notices.store import channels, deliveries
from raygate.services.gateway import Gateway, Submit
from raygate.store.db.database import Tx
from raygate.store.jobs import events
from raygate.store.jobs.events import EventRow

_LONGEST_REASON = 2000


def check_channels(tx: Tx, submit: Submit) -> None:
    """Refuse a job that names a channel which its project lacks."""
    if names := channel_names(submit.spec.notify):
        known = channels.of_project(tx, submit.caller.project)
        for name in names:
            if name not in known:
                raise Invalid(f"notify: {unknown('channel', name, known)} (an admin can `raygate channel set` it)")


def add_notices(tx: Tx, gateway: Gateway) -> bool:
    """Turn a batch of the events that the channels have not seen into deliveries. Returns whether more may wait."""
    channels.lock(tx)
    position = channels.lowest_position(tx)
    batch = [] if position is None else events.after(tx, None, position, events.BATCH)
    channels_of = functools.cache(functools.partial(channels.of_project, tx))
    for event in (event for event in batch if event.notify is not None):
        known = channels_of(event.project)
        # A schedule that fails because its channel has gone must still reach somebody.
        wanted = event.notify if event.kind == JOB else _reachable(event.notify, known)
        for name in subscribed(wanted or _defaults(gateway.config, event.project), event.type):
            channel = known.get(name)
            if channel and channel.position < event.position:
                deliveries.add(tx, channel.id, _notice(gateway, name, event))
    if batch:
        channels.advance(tx, batch[-1].position)
    return len(batch) == events.BATCH


def make_id(gateway: Gateway, *facts: object) -> str:
    """Return a notice's id. The same facts give the same id, also after a backup is restored."""
    return f"msg_{hashlib.sha256(repr((gateway.id, *facts)).encode()).hexdigest()[:28]}"


def _reachable(notify: list[str], known: Container[str]) -> list[str]:
    """Return the subscriptions whose channels still exist."""
    return [entry for entry in notify if all(name in known for name in channel_names([entry]))]


def _defaults(config: Config, project: str) -> list[str]:
    return config.projects[project].notify if project in config.projects else []


def _notice(gateway: Gateway, channel: str, event: EventRow) -> Notice:
    is_job = event.kind == JOB
    return Notice(
        id=make_id(gateway, channel, event.job if is_job else (event.project, event.name), event.type, event.at),
        type=f"job.{event.type}" if is_job else event.type,
        at=event.at,
        project=event.project,
        reason=event.message[:_LONGEST_REASON],
        name=event.name,
        job=event.name if is_job else None,
        seq=event.job,
        user=event.user,
        attempt=event.attempt,
        cause=event.cause and event.cause.value,
    )
