import click


@click.command()
def file() -> None:
    pass
