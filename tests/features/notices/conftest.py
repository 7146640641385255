import itertools
from contextlib import closing
from functools import partial
from types import SimpleNamespace

import pytest

from tests.support.receivers import ON_LOOPBACK, MailServer, Receiver, retrying_quickly
from tests.support.stand_in import StandIn, roomy
from tests.support.terminal import Terminal


@pytest.fixture
def receiver():
    with closing(Receiver()) as receiver:
        yield receiver


@pytest.fixture(scope="module")
def site(start_for_module):
    projects = {f"team-{number}": {} for number in range(60)} | {"with-defaults": {"notify": ["ops:failed"]}}
    with StandIn() as stand_in, closing(MailServer()) as mail:
        server = {"smtp": mail.settings(), "public_url": "https://gateway.example.com/"}
        config = roomy(ON_LOOPBACK | {"server": server, "projects": projects})
        gateway = start_for_module(config, prepare=partial(retrying_quickly, stand_in.prepare))
        yield SimpleNamespace(gateway=gateway, stand_in=stand_in, mail=mail, numbers=itertools.count())


@pytest.fixture
def cli(site, tmp_path):
    """The terminal of an admin named ada, in a project of its own."""
    project = f"team-{next(site.numbers)}"
    token = site.gateway.token_for("ada", project, "admin")
    terminal = Terminal(tmp_path, site.gateway, token)
    terminal.project, terminal.client = project, site.gateway.client(token)
    yield terminal
    for channel in terminal.client.channels():
        terminal.client.delete_channel(channel.name)
