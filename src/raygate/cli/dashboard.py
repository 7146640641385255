import click


@click.command()
def dashboard() -> None:
    pass
