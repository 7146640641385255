"""raygate run."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from raygate.cli.connection import with_connect
from raygate.cli.failures import INTERRUPTED
from raygate.cli.outcome import ExitsAsJob, detach_option, follow_new
from raygate.cli.output import print_facts, print_json, remark

if TYPE_CHECKING:
    from raygate.domain.views import Forecast
    from raygate.sdk.client import Client
    from raygate.sdk.job import Job


def _pairs(context: click.Context, option: click.Parameter, values: tuple[str, ...]) -> dict[str, str]:
    pairs = {}
    for name, equals, value in (value.partition("=") for value in values):
        if not equals and option.name != "env":
            raise click.BadParameter("write it as KEY=VALUE")
        if not equals and name not in os.environ:
            raise click.BadParameter(f"{name[:60]!r} is not set here; write NAME=VALUE")
        pairs[name] = value if equals else os.environ[name]
    return pairs


@click.command(cls=ExitsAsJob, context_settings={"allow_interspersed_args": False})
@click.argument("command", nargs=-1, metavar="-- COMMAND...")
@click.option(
    "-f",
    "--file",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="A job file or a KubeRay RayJob manifest. Its local paths start from its own folder, and flags override it.",
)
@detach_option
@click.option("--dry-run", is_flag=True, help="Say what would happen, and submit nothing.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON, with --dry-run or --detach.")
@click.option("--id", metavar="ID", help="The job's id, unique in the project. Made up by default.")
@click.option("--queue", metavar="NAME", help="By default the project's first.")
@click.option("--profile", metavar="NAME", help="How the cluster is built. By default the project's first.")
@click.option("--priority", metavar="N|CLASS", help="Higher goes first. By default 0.")
@click.option("--retries", type=click.IntRange(0), metavar="N", help="How often to try again after a failure.")
@click.option(
    "--retry-on",
    type=click.Choice(["exit", "cluster_lost"], case_sensitive=False),
    multiple=True,
    help="The cause that --retries covers. By default both.",
)
@click.option("--timeout", metavar="DURATION", help="How long each attempt may run, such as 90s or 1h30m.")
@click.option("--start-timeout", metavar="DURATION", help="How long an admitted attempt may take to start running.")
@click.option("--cpus", metavar="N", help="CPUs to book from the queue's quota, such as 4 or 500m. By default 1.")
@click.option("--memory", metavar="SIZE", help="Memory to book, such as 8Gi.")
@click.option("--gpus", metavar="N", help="GPUs to book.")
@click.option("--workers", type=click.IntRange(0), metavar="N", help="Run on a dedicated cluster with N workers.")
@click.option("--python", metavar="VERSION", help="The version of Python, such as 3.12.")
@click.option("--image", metavar="IMAGE", help="A container image from the project's registries; '' for the profile's.")
@click.option(
    "--working-dir",
    type=click.Path(),
    metavar="PATH|URI",
    help="The folder or archive that the command runs in. By default the current folder, or the job file's.",
)
@click.option("--no-working-dir", is_flag=True, help="Send no folder.")
@click.option(
    "--pip", metavar="REQUIREMENT|FILE", multiple=True, help="A package to install, or a requirements file. Repeatable."
)
@click.option(
    "-e",
    "--env",
    metavar="NAME[=VALUE]",
    multiple=True,
    callback=_pairs,
    help="An environment variable; without a value, the one that it has here. Repeatable.",
)
@click.option("--secret", "secrets", metavar="NAME", multiple=True, help="A secret to set as a variable. Repeatable.")
@click.option("--metadata", metavar="KEY=VALUE", multiple=True, callback=_pairs, help="A note to keep. Repeatable.")
@click.option("--runtime-env", metavar="FILE|JSON", help="Ray's runtime_env, as a YAML or JSON file, or inline JSON.")
@with_connect
def run(connect: Callable[..., "Client"], detach: bool, dry_run: bool, as_json: bool, **flags: Any) -> None:
    """Run a command as a job, and follow its log.

    Sends the working directory, without what .gitignore and .rayignore match. The log goes to stdout and progress to
    stderr. Ctrl-C leaves the job running. If no gateway is set up, the embedded one is started.

    Several words reach the command as they are. A single one is a shell line, in which pipes and variables work.

    \b
      raygate run --pip requirements.txt -- python train.py --epochs 3
      raygate run 'python prepare.py && python train.py'
      raygate run -f job.yaml --queue gpu
    """
    if as_json and not (dry_run or detach):
        raise click.UsageError("--json needs --dry-run or --detach, since the log goes to stdout")
    command, options = _describe_job(**flags)
    client = connect(create=True)
    if dry_run:
        forecast = client.forecast(command, **options)
        print_json(forecast) if as_json else _print_forecast(forecast)
        return
    job = _submit(client, command, options)
    if as_json:
        print_json(job.info())
    else:
        follow_new(job, detach)


def _describe_job(
    command: tuple[str, ...],
    file: Path | None,
    runtime_env: str | None,
    working_dir: str | None,
    no_working_dir: bool,
    pip: tuple[str, ...],
    **flags: Any,
) -> tuple[str | tuple[str, ...], dict[str, Any]]:
    """The command and the SDK's options: the file's, overridden by the flags."""
    spec: dict[str, Any] = {}
    folder: Path | None = Path()
    env: dict[str, Any] = {}
    if file or runtime_env:
        from raygate.cli.job_files import read_job_file, read_runtime_env

        spec, folder = read_job_file(file) if file else (spec, folder)
        env = spec.get("runtime_env", {}) | (read_runtime_env(runtime_env) if runtime_env else {})
    in_file = spec.pop("command", None)
    if not command and not in_file:
        raise click.UsageError("give a command, as in `raygate run -- python train.py`, or a job file that has one")
    if working_dir and no_working_dir:
        raise click.UsageError("give --working-dir or --no-working-dir, not both")
    working_dir = working_dir or env.get("working_dir") or (str(folder) if folder else None)
    env["working_dir"] = None if no_working_dir else working_dir
    if pip:
        installer = "uv" if env.get("uv") else "pip"
        settings = env[installer] if isinstance(env.get(installer), dict) else None
        env[installer] = settings | {"packages": _requirements(pip)} if settings else _requirements(pip)
    flags["metadata"] = (spec.get("metadata") or {}) | flags["metadata"]
    flags["secrets"] = list(dict.fromkeys([*(spec.get("secrets") or []), *flags["secrets"]]))
    options = spec | {name: value for name, value in flags.items() if value not in (None, ())}
    options |= {"image": options.get("image") or None, "runtime_env": env}
    return (command[0] if len(command) == 1 else command or in_file), options


def _requirements(given: tuple[str, ...]) -> list[str]:
    from raygate.sdk.requirements import read_requirements

    requirements = []
    for item in given:
        is_file = item.lower().endswith((".txt", ".in", ".lock")) and "://" not in item
        requirements += read_requirements(Path(item)) if is_file else [item]
    return requirements


def _submit(client: "Client", command: str | tuple[str, ...], options: dict[str, Any]) -> "Job":
    from raygate.cli.progress import StatusLine

    try:
        with StatusLine() as line:
            line.show_if_slow("packing the job's files")
            return client.submit(command, progress=line.show_upload, **options)
    except KeyboardInterrupt:
        remark("interrupted before the gateway confirmed the job; `raygate ls` shows whether it arrived")
        raise click.exceptions.Exit(INTERRUPTED) from None


def _print_forecast(forecast: "Forecast") -> None:
    from raygate.domain.quantities import format_resources

    print_facts(
        {
            "Would": "start now" if forecast.starts_now else "wait",
            "Reason": forecast.reason,
            "Queue": forecast.queue,
            "Priority": forecast.priority,
            "Profile": forecast.profile,
            "Flavor": forecast.flavor,
            "Charge": format_resources(forecast.charge),
        }
    )
