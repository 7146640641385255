"""raygate events."""

import json
from typing import TYPE_CHECKING

import click

from raygate.cli.connection import all_projects_option, with_client
from raygate.cli.output import moment, printable

if TYPE_CHECKING:
    from raygate.sdk.client import Client


@click.command()
@click.option("-f", "--follow", is_flag=True, help="Keep printing new events.")
@click.option("--after", metavar="CURSOR", help="Begin after the event with this cursor.")
@all_projects_option
@click.option("--json", "as_json", is_flag=True, help="Print JSON, one event a line.")
@with_client
def events(client: "Client", follow: bool, after: str | None, all_projects: bool, as_json: bool) -> None:
    """Print what happened to the project's jobs, apps, schedules, budget and back ends, oldest first.

    Each line has the event's cursor, time, subject's name, type and message.
    """
    for event in client.events(after=after, follow=follow, all_projects=all_projects):
        if as_json:
            click.echo(json.dumps(vars(event) | {"at": event.at.isoformat()}))
        else:
            name = f"{event.project}/{event.name}" if all_projects else event.name
            click.echo(printable(f"{event.cursor}  {moment(event.at)}  {name}  {event.type:11}  {event.message}"))
