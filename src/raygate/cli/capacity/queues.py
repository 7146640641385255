"""raygate queue."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import click

from raygate.cli.connection import with_client
from raygate.cli.failures import act_on_each
from raygate.cli.operating.config import warn_of_old_settings
from raygate.cli.output import json_option, print_json, print_table, remark, span
from raygate.domain.quantities import format_amount
from raygate.domain.states import QueueMode

if TYPE_CHECKING:
    from raygate.domain.capacity.views import QueueInfo
    from raygate.sdk.client import Client


@click.group()
def queue() -> None:
    """See queues and their quota, and hold or resume them."""


@queue.command()
@json_option
@with_client
def ls(client: "Client", as_json: bool) -> None:
    """List queues, with how much of their quota is in use."""
    queues = client.queues()
    warn_of_old_settings(client)
    if as_json:
        print_json(queues)
        return
    headings = [
        "QUEUE",
        "MODE",
        "COHORT",
        "WAITING",
        "RUNNING",
        "FLAVOR",
        "RESOURCE",
        "USED",
        "QUOTA",
        "BORROWED",
        "LENT",
    ]
    print_table(headings, (row for each in queues for row in _rows(each)), empty="no queues")
    if outages := [[q.name, o.flavor, o.project, span(o.since), o.reason] for q in queues for o in q.outages]:
        click.echo()
        print_table(["QUEUE", "FLAVOR", "PROJECT", "DOWN FOR", "REASON"], outages)


def _rows(info: "QueueInfo") -> Iterator[list[object]]:
    first: list[object] = [info.name, info.mode, info.cohort, info.waiting, info.running]
    if not info.quota:
        yield [*first, None, None, None, "no limit" if info.configured else "not configured", None, None]
    for use in info.quota:
        amounts = (format_amount(use.resource, amount) for amount in (use.used, use.nominal, use.borrowed, use.lent))
        yield [*first, use.flavor, use.resource, *amounts]
        first = [""] * len(first)


def _add_mode_command(verb: str, mode: QueueMode, summary: str) -> None:
    @queue.command(verb, help=f"{summary}\n\nFor operators.")
    @click.argument("names", nargs=-1, required=True, metavar="NAME...")
    @with_client
    def set_modes(client: "Client", names: tuple[str, ...]) -> None:
        def set_mode(name: str) -> None:
            info = client.set_queue_mode(name, mode)
            remark(f"queue {info.name} is {info.mode}, with {info.running} running and {info.waiting} waiting")

        if not act_on_each(names, set_mode):
            raise click.exceptions.Exit(1)


_add_mode_command("hold", QueueMode.HELD, "Admit no more jobs, and let the running ones finish.")
_add_mode_command("drain", QueueMode.DRAINED, "Admit no more jobs, and send the running ones back to wait.")
_add_mode_command("resume", QueueMode.OPEN, "Admit jobs again.")
