"""raygate completion."""

import click

from raygate.domain.errors import RaygateError


@click.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
def completion(shell: str) -> None:
    """Print a script that completes commands, options and job ids.

    \b
      eval "$(raygate completion bash)"    # in ~/.bashrc
      eval "$(raygate completion zsh)"     # in ~/.zshrc
      raygate completion fish | source     # in ~/.config/fish/config.fish
    """
    from click.shell_completion import get_completion_class

    script = get_completion_class(shell)
    assert script
    click.echo(script(click.get_current_context().find_root().command, {}, "raygate", "_RAYGATE_COMPLETE").source())


def job_ids(context: click.Context, argument: click.Parameter, start: str) -> list[str]:
    """Quick and silent: it starts no gateway, and reports no error."""
    import shlex

    from raygate.sdk.client import Client

    try:
        with Client(context.params.get("address"), project=context.params.get("project"), timeout=2) as client:
            ids = [job.id for job in client.jobs(search=start or None, limit=100)]
    except (RaygateError, OSError):
        return []
    # Others choose these ids, and a shell puts a completion on the command line as it is.
    return [job_id for job_id in ids if job_id.startswith(start) and shlex.quote(job_id) == job_id]
