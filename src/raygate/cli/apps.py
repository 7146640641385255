import click


@click.command()
def app() -> None:
    pass
