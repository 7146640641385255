"""raygate usage."""

from datetime import timedelta
from typing import TYPE_CHECKING

import click

from raygate.cli.connection import all_projects_option, with_client
from raygate.cli.output import json_option, print_json, print_table, remark
from raygate.domain.states import Role

if TYPE_CHECKING:
    from raygate.domain.usage.views import Usage, UsageReport
    from raygate.sdk.client import Client


@click.command()
@click.option("--since", default="30d", metavar="DAY", help="The first day: 2026-11-15, 2026-11, or by default 30d.")
@click.option("--until", metavar="DAY", help="The last day. By default today.")
@click.option(
    "--by", default="user", metavar="KEY", help="user (the default), project, queue, flavor or a metadata key."
)
@all_projects_option
@json_option
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV.")
@with_client
def usage(
    client: "Client", since: str, until: str | None, by: str, all_projects: bool, as_json: bool, as_csv: bool
) -> None:
    """Show the hours that jobs booked and what they cost, with the project's budget and storage.

    It covers whole days in UTC, and includes the jobs that still run.
    """
    from raygate.domain.spreadsheets import to_csv
    from raygate.domain.usage.views import as_table

    if as_json and as_csv:
        raise click.UsageError("choose --json or --csv, not both")
    if by.lower() == "project" and not (all_projects or client.project):
        all_projects = client.me().role is Role.OPERATOR
    report = client.usage(since=since, until=until, by=by, all_projects=all_projects)
    if report.rows and all(row.name is None for row in report.rows):
        remark(f"no job of these days has the metadata key {by!r}; --by also takes user, project, queue and flavor")
    if as_csv:
        click.echo(to_csv(as_table(report)).encode(), nl=False)
        return
    budgets, storage = client.budgets(all_projects=all_projects), client.storage_use(all_projects=all_projects)
    if as_json:
        print_json(vars(report) | {"budgets": budgets, "storage": storage})
        return
    from raygate.domain.quantities import format_bytes

    _print_report(report, all_projects)
    click.echo()
    for budget in budgets:
        of = f"{budget.spent:,.2f} of {budget.amount:,.2f}"
        click.echo(f"Budget of {budget.project}: {of} this {budget.per}; it renews on {budget.renews_at:%Y-%m-%d}")
    for use in storage:
        limit = "" if use.limit is None else f" of {format_bytes(use.limit)}"
        parts = ", ".join(f"{kind} {format_bytes(size)}" for kind, size in use.parts.items())
        click.echo(f"Storage of {use.project}: {format_bytes(use.used)}{limit} ({parts})")
    for budget in budgets:
        if budget.warning:
            remark(budget.warning)


def _print_report(report: "UsageReport", all_projects: bool) -> None:
    period = f"from {report.start:%Y-%m-%d} to {report.end - timedelta(1):%Y-%m-%d} UTC"
    if not report.rows:
        click.echo(f"Nothing ran {period}")
        return
    click.echo(f"Usage {period}\n")
    table: list[list[str | None]] = [
        ["PROJECT", report.by.upper(), "ATTEMPTS", "CPU HOURS", "GPU HOURS", "GIB HOURS", "WAITING HOURS", "COST"],
        *([row.project, row.name, *_amounts(row)] for row in report.rows),
        ["", "total", *_amounts(report.total)],
    ]
    shows_projects = all_projects and any(row.project for row in report.rows) and report.by != "project"
    headings, *rows = (row if shows_projects else row[1:] for row in table)
    print_table([str(heading) for heading in headings], rows)


def _amounts(used: "Usage") -> list[str]:
    amounts = (used.cpu_hours, used.gpu_hours, used.memory_gib_hours, used.waiting_hours, used.cost)
    return [f"{used.attempts:,}", *("<0.01" if 0 < amount < 0.005 else f"{amount:,.2f}" for amount in amounts)]
