"""Where a test's gateway keeps its data."""

from contextlib import contextmanager


@contextmanager
def fresh_storage():
    """Keys for the configuration's `server` section, and variables for the server's environment."""
    yield {}, {}
