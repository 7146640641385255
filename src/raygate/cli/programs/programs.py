"""raygate program."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from raygate.cli.completion import program_names
from raygate.cli.connection import Connect, with_client, with_connect
from raygate.cli.jobs.job_options import (
    default_options,
    describe_job,
    file_option,
    json_object,
    run_options,
    work_options,
)
from raygate.cli.jobs.outcome import ExitsAsJob, detach_option, exit_with_result, follow
from raygate.cli.output import json_option, moment, print_facts, print_json, print_table, remark

if TYPE_CHECKING:
    from raygate.domain.views import ProgramInfo
    from raygate.sdk.client import Client

_name_argument = click.argument("name", shell_complete=program_names)
_program_argument = click.argument("reference", metavar="[PROJECT/]NAME[@VERSION]", shell_complete=program_names)


@click.group()
def program() -> None:
    """Publish a job as a program, and run it with arguments to get a result."""


@program.command()
@_name_argument
@click.argument("command", nargs=-1, metavar="-- COMMAND...")
@click.option("--description", default="", metavar="TEXT", help="What it does, for those who run it.")
@click.option("--schema", metavar="JSON|FILE", callback=json_object, help="A JSON Schema that its arguments must fit.")
@click.option("--from-job", metavar="ID", help="Publish a past job's command, code and settings.")
@file_option
@default_options
@work_options
@json_option
@with_connect
def push(
    connect: Connect,
    name: str,
    description: str,
    schema: dict[str, Any] | None,
    from_job: str | None,
    as_json: bool,
    **flags: Any,
) -> None:
    """Publish the next version of a program, and print its name.

    Sends the current folder, unless --archive, --image or --from-job says where the code is. A command of the form
    MODULE:CALLABLE is called with the arguments as keywords, and what it returns is the result.

    \b
      raygate program push train --schema schema.json --pip torch -- train:main
      raygate program push report --archive code.tar.gz -- python report.py
      raygate program push train --from-job job-k3v9x2
    """
    from raygate.cli.jobs.progress import StatusLine

    if from_job and any(value or value == 0 for value in flags.values() if value is not False):
        raise click.UsageError("--from-job takes the job as it is; add only --description and --schema")
    command, options = (None, {}) if from_job else describe_job(None if flags["image"] else Path(), **flags)
    options |= {"from_job": from_job, "description": description, "arguments_schema": schema}
    client = connect(create=True)
    with StatusLine() as line:
        line.show_if_slow("packing the program's files")
        pushed = client.push_program(name, command, progress=line.show_upload, **options)
    print_json(pushed) if as_json else click.echo(f"{pushed.name}@{pushed.version}")


@program.command()
@click.argument("name", metavar="[[PROJECT/]NAME]", required=False, shell_complete=program_names)
@json_option
@with_client
def ls(client: "Client", name: str | None, as_json: bool) -> None:
    """List the programs that you can run, or the versions of one."""
    programs = list(client.program_versions(name) if name else client.programs())
    rows = (
        [p.project, p.name, p.version, moment(p.created_at), p.created_by, p.description.partition("\n")[0]]
        for p in programs
    )
    headings = ["PROJECT", "NAME", "VERSION", "PUSHED", "BY", "DESCRIPTION"]
    print_json(programs) if as_json else print_table(headings, rows, empty="no programs")


@program.command()
@_program_argument
@json_option
@with_client
def show(client: "Client", reference: str, as_json: bool) -> None:
    """Show a program, with the schema of its arguments."""
    info = client.program(reference)
    print_json(info) if as_json else _print_program(info)


def _print_program(info: "ProgramInfo") -> None:
    spec, schema = info.spec or {}, info.arguments_schema
    print_facts(
        {
            "Program": f"{info.project}/{info.name}@{info.version}",
            "Description": info.description,
            "Command": spec.get("command"),
            "Image": spec.get("image"),
            "Profile": spec.get("profile"),
            "Pushed": f"{moment(info.created_at)} by {info.created_by}",
            "Shared with": ", ".join(info.shared_with),
            "Arguments": "any" if schema is None else json.dumps(schema, indent=2, ensure_ascii=False),
        }
    )


@program.command(cls=ExitsAsJob)
@_program_argument
@detach_option
@run_options
@default_options
@with_client
def run(client: "Client", reference: str, detach: bool, arguments: dict[str, Any] | None, **options: Any) -> None:
    """Run a program, and print its result as JSON.

    The log goes to stderr. After --detach, `raygate result ID` gives the result.

    \b
      raygate program run train --args '{"epochs": 3}'
      raygate program run research/train@2 --args arguments.json
    """
    # A flag that was not given must not override the program's own setting.
    options = {name: value for name, value in options.items() if value not in (None, {}, ())}
    job = client.run_program(reference, arguments, **options)
    if detach:
        click.echo(job.id)
        return
    remark(f"submitted job {job.id}")
    exit_with_result(job, follow(job, log_to_stderr=True))


@program.command()
@_name_argument
@click.argument("other", metavar="PROJECT")
@click.option("--revoke", is_flag=True, help="Stop sharing it with that project.")
@with_client
def share(client: "Client", name: str, other: str, revoke: bool) -> None:
    """Let another project run a program, without showing its code."""
    if revoke:
        client.unshare_program(name, other)
        remark(f"project {other} can no longer run {name}")
    else:
        client.share_program(name, other)
        remark(f"project {other} can run it with `raygate program run {client.program(name).project}/{name}`")


@program.command()
@_name_argument
@with_client
def rm(client: "Client", name: str) -> None:
    """Remove a program, with all its versions."""
    client.delete_program(name)
