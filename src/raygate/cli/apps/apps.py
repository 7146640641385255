"""raygate app."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from raygate.cli.connection import Connect, all_projects_option, with_client, with_connect
from raygate.cli.failures import INTERRUPTED, act_on_each
from raygate.cli.jobs.job_options import HOSTING_PARAMETERS, code_options, hosting_options, overridden, with_code
from raygate.cli.output import json_option, moment, print_facts, print_json, print_table, printable, remark, span
from raygate.domain.apps.views import AppInfo, AppState
from raygate.domain.quantities import parse_duration

if TYPE_CHECKING:
    from raygate.sdk.client import Client


@click.group()
def app() -> None:
    """Keep Ray Serve apps running, and reach them through the gateway."""


@app.command()
@click.argument("target", metavar="MODULE:APP|FILE")
@click.argument("arguments", metavar="[KEY=VALUE]...", nargs=-1)
@click.option("--name", metavar="NAME", help="With MODULE:APP: the app's name. By default the module's.")
@click.option(
    "--route-prefix", metavar="PATH", help="With MODULE:APP: its route below /apps/PROJECT. By default /NAME."
)
@click.option("--public", is_flag=True, help="Answer requests that have no token.")
@code_options
@hosting_options
@click.option("--detach", is_flag=True, help="Do not wait until the apps are healthy.")
@click.option(
    "--timeout", type=parse_duration, metavar="DURATION", help="Stop waiting after this long, and exit with 1."
)
@json_option
@with_connect
def deploy(connect: Connect, detach: bool, timeout: float | None, as_json: bool, **flags: Any) -> None:
    """Deploy apps, wait until they are healthy, and print their URLs.

    Takes an import path, a Serve config file or a RayService manifest, and sends the current folder or the config's.
    The project's other apps stay. If a new version fails, the one before is put back; if it fails only as its replicas
    start, requests may get 503 for some seconds until then.

    A project's apps share one cluster. The options from --cpus to --image describe it and are remembered, and a
    change to them restarts all of the apps.

    \b
      raygate app deploy model:app --pip torch --secret HF_TOKEN
      raygate app deploy model:build size=large --name large --public
      raygate app deploy serve.yaml
    """
    from raygate.cli.jobs.progress import StatusLine

    config, hosting = _describe(**flags)
    client = connect(create=True)
    with StatusLine() as line:
        line.show_if_slow("packing the app's files")
        apps = client.deploy_apps(config, hosting=hosting, progress=line.show_upload)

        def watch(info: AppInfo) -> None:
            line.show(f"{info.name}: {info.reason}")

        try:
            apps = apps if detach else client.wait_for_apps([each.name for each in apps], timeout=timeout, watch=watch)
        except KeyboardInterrupt:
            line.say("the deploy goes on; `raygate app ls` shows how it ends")
            raise click.exceptions.Exit(INTERRUPTED) from None
    if as_json:
        print_json(apps)
    unwell = [] if detach else [each for each in apps if each.state is not AppState.RUNNING]
    for each in apps:
        if each in unwell:
            remark(
                f"app {each.name} {'failed' if each.state is AppState.FAILED else f'is {each.state}'}: {each.reason}"
            )
        elif each.path and not as_json:
            click.echo(printable(client.address + each.path))
    if unwell:
        raise click.exceptions.Exit(1)


def _describe(
    target: str,
    arguments: tuple[str, ...],
    name: str | None,
    route_prefix: str | None,
    public: bool,
    env: dict[str, str],
    secrets: tuple[str, ...],
    **flags: Any,
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the Serve config and its cluster's options, from the target and the flags that override it."""
    chosen = {parameter: flags.pop(parameter) for parameter in HOSTING_PARAMETERS}
    path = Path(target)
    if path.is_file() or path.suffix.lower() in (".yaml", ".yml", ".json"):
        from raygate.cli.apps.app_files import read_app_file

        if arguments or name or route_prefix or path.suffix == ".py":
            hint = f"; for {path.name}, give {path.stem}:app" if path.suffix == ".py" else ""
            raise click.UsageError(f"a config file names its own apps, with their routes and arguments{hint}")
        config, hosting, folder = read_app_file(path)
    else:
        config, hosting, folder = {"applications": [_imported(target, arguments, name, route_prefix)]}, {}, Path()
    for each in config["applications"]:
        code = {
            key: value
            for key, value in with_code(each.get("runtime_env", {}), folder, **flags).items()
            if value is not None
        }
        own = code["raygate"] if isinstance(code.get("raygate"), dict) else {}
        each["runtime_env"] = code | ({"env_vars": code.get("env_vars", {}) | env} if env else {})
        if public:
            each["public"] = True
        if secrets and isinstance(listed := each.get("secrets") or own.get("secrets") or [], list):
            each["secrets"] = [*listed, *(secret for secret in secrets if secret not in listed)]
    return config, overridden(hosting, chosen)


def _imported(path: str, arguments: tuple[str, ...], name: str | None, route_prefix: str | None) -> dict[str, Any]:
    if not all("=" in argument for argument in arguments):
        raise click.UsageError("write the arguments of an app's builder as KEY=VALUE")
    module = path.partition(":")[0] if ":" in path else path.rpartition(".")[0]
    name = name or module.rpartition(".")[2] or "default"
    args = {"args": dict(argument.split("=", 1) for argument in arguments)} if arguments else {}
    return {"name": name, "route_prefix": route_prefix or f"/{name}", "import_path": path} | args


@app.command()
@all_projects_option
@json_option
@with_client
def ls(client: "Client", all_projects: bool, as_json: bool) -> None:
    """List apps."""
    apps = client.apps(all_projects=all_projects)
    rows = (
        [
            *(
                a.name,
                a.project,
                a.state,
                "public" if a.public else "token",
                a.path,
                a.deployed_by,
                span(a.deployed_at),
            ),
            a.reason.partition("\n")[0],
        ]
        for a in apps
    )
    headings = ["NAME", "PROJECT", "STATE", "ACCESS", "PATH", "BY", "AGE", "REASON"]
    print_json(apps) if as_json else print_table(headings, rows, empty="no apps")


@app.command()
@click.argument("name")
@json_option
@with_client
def status(client: "Client", name: str, as_json: bool) -> None:
    """Show an app and its deployments, and why it waits or failed."""
    info = client.app(name)
    if as_json:
        print_json(info)
        return
    earlier = ", its previous version" if info.state is AppState.FAILED else ""
    print_facts(
        {
            "App": info.name,
            "State": info.state,
            "Serving": f"yes{earlier}" if info.serving else "no",
            "URL": info.path and client.address + info.path,
            "Access": "public" if info.public else "the project's tokens",
            "Import path": info.config["import_path"],
            "Secrets": ", ".join(info.secrets),
            "Deployed": f"{moment(info.deployed_at)} by {info.deployed_by}",
            "Job": info.job,
            "Cluster": info.cluster,
            "Reason": info.reason,
        }
    )
    if info.deployments:
        click.echo()
        rows = ([d.name, d.status, f"{d.replicas}/{d.target_replicas}"] for d in info.deployments)
        print_table(["DEPLOYMENT", "STATUS", "REPLICAS"], rows)


@app.command()
@click.argument("name")
@click.option("-f", "--follow", is_flag=True, help="Go on until the app is removed.")
@click.option(
    "-n",
    "--tail",
    type=click.IntRange(0, 1000),
    default=100,
    metavar="N",
    help="The last N lines of each stream. By default 100.",
)
@with_client
def logs(client: "Client", name: str, follow: bool, tail: int) -> None:
    """Print what an app's replicas have printed and logged, with each request and the traceback of each 500.

    Each line begins with its deployment and its replica. A replica's stdout comes before its stderr.
    """
    printed = False
    for lines in client.app_logs(name, follow=follow, tail=tail):
        sys.stdout.buffer.write(lines)
        sys.stdout.buffer.flush()
        printed = True
    if follow:
        remark(f"app {name} has been removed")
    elif tail and not printed:
        remark(f"no replica of app {name} has printed anything; `raygate app status {name}` shows whether it has one")


@app.command()
@click.argument("names", metavar="NAME...", nargs=-1, required=True)
@with_client
def rm(client: "Client", names: tuple[str, ...]) -> None:
    """Remove apps. Removing the project's last app also removes its cluster."""

    def remove(name: str) -> None:
        client.delete_app(name)
        remark(f"removing app {name}")

    if not act_on_each(names, remove):
        raise click.exceptions.Exit(1)
