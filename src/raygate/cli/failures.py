"""Reports a command's failure as a line or two on stderr and an exit code, never a traceback."""

import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import click

from raygate.cli.output import printable
from raygate.domain.errors import RaygateError

T = TypeVar("T")

INTERRUPTED = 130
_PIPE_CLOSED = 141


@contextmanager
def reported(exit_code: int | None = None) -> Iterator[None]:
    """Turn errors in the block into a message and an exit. `exit_code` replaces the usual 1 and 2."""
    try:
        try:
            yield
            sys.stdout.flush()
        except BrokenPipeError:
            # Python flushes again at exit, and would complain.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            raise click.exceptions.Exit(_PIPE_CLOSED) from None
        except KeyboardInterrupt:
            raise click.exceptions.Exit(INTERRUPTED) from None
        except RaygateError as error:
            raise click.ClickException(printable(error, lines=True)) from None
        except OSError as error:
            place = f"{error.filename}: " if error.filename else ""
            raise click.ClickException(printable(f"{place}{error.strerror or error}")) from None
    except click.ClickException as error:
        if exit_code is None:
            raise
        error.show()
        raise click.exceptions.Exit(exit_code) from None


def act_on_each(names: Iterable[T], act: Callable[[T], None]) -> bool:
    """Call `act` on each name, and return whether all calls succeeded. A refusal is printed, and the rest go on."""
    complete = True
    for name in names:
        try:
            act(name)
        except RaygateError as error:
            if error.status not in (400, 403, 404, 409):
                raise
            click.echo(f"Error: {printable(error)}", err=True)
            complete = False
    return complete
