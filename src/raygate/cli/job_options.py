"""The flags that describe a job, shared by `run`, `program push` and `program run`."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from raygate.cli.connection import Command


def parse_pairs(context: click.Context, option: click.Parameter, values: tuple[str, ...]) -> dict[str, str]:
    pairs = {}
    for name, equals, value in (value.partition("=") for value in values):
        if not equals and option.name != "env":
            raise click.BadParameter("write it as KEY=VALUE")
        if not equals and name not in os.environ:
            raise click.BadParameter(f"{name[:60]!r} is not set here; write NAME=VALUE")
        pairs[name] = value if equals else os.environ[name]
    return pairs


def json_object(context: click.Context, option: click.Parameter, value: str | None) -> dict[str, Any] | None:
    from raygate.cli.json_input import read_json_object

    return None if value is None else read_json_object(value, option.opts[0])


def _together(*options: Callable[[Command], Command]) -> Callable[[Command], Command]:
    def add(command: Command) -> Command:
        for option in reversed(options):
            command = option(command)
        return command

    return add


file_option = click.option(
    "-f",
    "--file",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="A job file or a KubeRay RayJob manifest. Its local paths start from its own folder, and flags override it.",
)

# What differs from one run of the same work to the next.
run_options = _together(
    click.option("--id", metavar="ID", help="The job's id, unique in the project. Made up by default."),
    click.option(
        "--args",
        "arguments",
        metavar="JSON|FILE",
        callback=json_object,
        help="The job's arguments: a JSON object, a file that holds one, or - for stdin.",
    ),
    click.option("--queue", metavar="NAME", help="By default the project's first."),
    click.option("--priority", metavar="N|CLASS", help="Higher goes first. By default 0."),
    click.option(
        "--metadata", metavar="KEY=VALUE", multiple=True, callback=parse_pairs, help="A note to keep. Repeatable."
    ),
)

# What a program sets, and its caller may override.
default_options = _together(
    click.option("--profile", metavar="NAME", help="How the cluster is built. By default the project's first."),
    click.option("--retries", type=click.IntRange(0), metavar="N", help="How often to try again after a failure."),
    click.option("--timeout", metavar="DURATION", help="How long each attempt may run, such as 90s or 1h30m."),
)

code_options = _together(
    click.option(
        "--working-dir",
        "--archive",
        type=click.Path(),
        metavar="PATH|URI",
        help="The folder, zip or tar that the command runs in. By default the current folder, or the job file's.",
    ),
    click.option("--no-working-dir", is_flag=True, help="Send no folder."),
    click.option(
        "--include",
        metavar="PATTERN",
        multiple=True,
        help="Also send these files of the folder, although .gitignore or .rayignore matches them. Repeatable.",
    ),
    click.option(
        "--pip",
        metavar="REQUIREMENT|FILE",
        multiple=True,
        help="A package to install, or a requirements file. Repeatable.",
    ),
    click.option(
        "-e",
        "--env",
        metavar="NAME[=VALUE]",
        multiple=True,
        callback=parse_pairs,
        help="An environment variable; without a value, the one that it has here. Repeatable.",
    ),
    click.option(
        "--secret", "secrets", metavar="NAME", multiple=True, help="A secret to set as a variable. Repeatable."
    ),
    click.option(
        "--runtime-env", metavar="FILE|JSON", help="Ray's runtime_env, as a YAML or JSON file, or inline JSON."
    ),
)

# The work itself: its needs, its code and its environment.
work_options = _together(
    click.option(
        "--retry-on",
        type=click.Choice(["exit", "cluster_lost"], case_sensitive=False),
        multiple=True,
        help="The cause that --retries covers. By default both.",
    ),
    click.option("--start-timeout", metavar="DURATION", help="How long an admitted attempt may take to start running."),
    click.option("--cpus", metavar="N", help="CPUs to book from the queue's quota, such as 4 or 500m. By default 1."),
    click.option("--memory", metavar="SIZE", help="Memory to book, such as 8Gi."),
    click.option("--gpus", metavar="N", help="GPUs to book."),
    click.option("--workers", type=click.IntRange(0), metavar="N", help="Run on a dedicated cluster with N workers."),
    click.option("--python", metavar="VERSION", help="The version of Python, such as 3.12."),
    click.option(
        "--image", metavar="IMAGE", help="A container image from the project's registries; '' for the profile's."
    ),
    code_options,
)


def describe_job(
    folder: Path | None,
    command: tuple[str, ...],
    file: Path | None,
    runtime_env: str | None,
    working_dir: str | None,
    no_working_dir: bool,
    include: tuple[str, ...],
    pip: tuple[str, ...],
    **flags: Any,
) -> tuple[str | tuple[str, ...], dict[str, Any]]:
    """The command and the SDK's options: the file's, overridden by the flags. `folder` is sent if none is named."""
    spec: dict[str, Any] = {}
    if file:
        from raygate.cli.job_files import read_job_file

        spec, folder = read_job_file(file)
    in_file = spec.pop("command", None)
    if not command and not in_file:
        raise click.UsageError("give a command after --, as in `-- python train.py`, or a job file that has one")
    env = with_code(spec.get("runtime_env", {}), folder, runtime_env, working_dir, no_working_dir, include, pip)
    flags["metadata"] = (spec.get("metadata") or {}) | flags.get("metadata", {})
    flags["secrets"] = list(dict.fromkeys([*(spec.get("secrets") or []), *flags["secrets"]]))
    options = spec | {name: value for name, value in flags.items() if value not in (None, ())}
    options |= {"image": options.get("image") or None, "runtime_env": env}
    return (command[0] if len(command) == 1 else command or in_file), options


def with_code(
    env: dict[str, Any],
    folder: Path | None,
    runtime_env: str | None,
    working_dir: str | None,
    no_working_dir: bool,
    include: tuple[str, ...],
    pip: tuple[str, ...],
) -> dict[str, Any]:
    """A copy of `env`, overridden by the flags. `folder` is sent if none is named."""
    env = dict(env)
    if runtime_env:
        from raygate.cli.job_files import read_runtime_env

        env |= read_runtime_env(runtime_env)
    if working_dir and no_working_dir:
        raise click.UsageError("give --working-dir or --no-working-dir, not both")
    working_dir = working_dir or env.get("working_dir") or (str(folder) if folder else None)
    env["working_dir"] = None if no_working_dir else working_dir
    if include and isinstance(listed := env.get("include") or [], list):
        env["include"] = [*listed, *include]
    if pip:
        from raygate.sdk.requirements import expand_requirements

        packages = expand_requirements(pip, env["working_dir"])
        installer = "uv" if env.get("uv") else "pip"
        settings = env[installer] if isinstance(env.get(installer), dict) else None
        env[installer] = settings | {"packages": packages} if settings else packages
    return env
