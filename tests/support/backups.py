"""`raygate backup` and `raygate restore`, as an operator runs them."""

import contextlib

from click.testing import CliRunner

from raygate.cli import raygate
from tests.support.gateway import GatewayProcess
from tests.support.storage import fresh_storage


def run_on(gateway, command, folder):
    """With the options and the variables of that gateway's server."""
    arguments = [command, folder, "--config", gateway.config_file, "--data-dir", gateway.data_dir]
    return CliRunner().invoke(raygate, list(map(str, arguments)), env=gateway.env, catch_exceptions=False)


def back_up(gateway, folder):
    result = run_on(gateway, "backup", folder)
    assert result.exit_code == 0, result.output
    return folder


@contextlib.contextmanager
def unstarted(folder, config=None, storage=None, **options):
    with (
        fresh_storage(storage) as (server, variables),
        contextlib.closing(GatewayProcess(folder, config, server=server, env=variables, **options)) as gateway,
    ):
        yield gateway


@contextlib.contextmanager
def restored(backup, folder, config=None, storage=None, **options):
    """A running gateway on new storage."""
    with unstarted(folder, config, storage, **options) as gateway:
        result = run_on(gateway, "restore", backup)
        assert result.exit_code == 0, result.output
        yield gateway.start()
        assert "Traceback" not in gateway.log, gateway.log
