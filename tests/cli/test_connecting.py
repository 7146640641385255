"""Finding a gateway, logging in, and the mistakes that people make on the way."""

import http.server
import json
import socket
import stat
import subprocess
import sys
import threading

import click
import pytest

from raygate.cli import raygate
from tests.support.gateway import clean_environment
from tests.support.terminal import Terminal


@pytest.fixture
def newcomer(tmp_path):
    return Terminal(tmp_path)


@pytest.fixture
def closed_port():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield reserved.getsockname()[1]


def test_login_and_logout(newcomer, cli, held):
    assert "raygate login URL" in newcomer.error("ls")
    assert f"of project {cli.project}" in newcomer(f"login {held.url}/", stdin=f"{cli.token}\r\n").stderr
    assert stat.S_IMODE((newcomer.home / "login.json").stat().st_mode) == 0o600
    newcomer("run -d --id from-login true")
    assert cli.column("ls", "ID") == ["from-login"]
    assert newcomer.json("env")["RAY_AUTH_TOKEN"] == cli.token
    assert "logged out" in newcomer("logout").stderr
    assert "no gateway is set up" in newcomer.error("ls")


def test_a_refused_login_keeps_the_saved_one(newcomer, cli, held):
    newcomer(f"login {held.url}", RAYGATE_TOKEN=cli.token)
    assert "token" in newcomer.error(f"login {held.url}", stdin="wrong")
    assert "pipe it in" in newcomer.error(f"login {held.url}", stdin="")
    newcomer("ls")


def test_a_broken_saved_login_says_how_to_mend_it(newcomer):
    newcomer.home.mkdir()
    (newcomer.home / "login.json").write_text("{")
    assert "raygate logout" in newcomer.error("ls")
    newcomer("logout")


def test_a_wrong_address(cli, held, closed_port):
    for address, advice in {
        f"http://127.0.0.1:{closed_port}": "check the address, and that the gateway is up",
        f"127.0.0.1:{held.port}": "write it like https://HOST",
        f"https://127.0.0.1:{held.port}": "its address starts with http://",
        f"{held.url}/wrong": "check the port and path",
        f"{held.url}/v1": "check the port and path",
    }.items():
        assert advice in cli.error("ls", RAYGATE_ADDRESS=address), address


def test_some_other_server_at_the_address(cli):
    with http.server.HTTPServer(("127.0.0.1", 0), _AnswersWithAPage) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        error = cli.error("ls", RAYGATE_ADDRESS=f"http://127.0.0.1:{server.server_port}")
    assert "is not a Raygate gateway" in error


class _AnswersWithAPage(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n<html>")


def test_a_busy_port(newcomer, held):
    with newcomer.start(f"server --port {held.port}") as server:
        said = server.stderr.read()
        assert server.wait() == 1
    assert f"port {held.port} on 127.0.0.1 is in use" in said and "--port" in said and "Traceback" not in said


def test_a_mistyped_command(newcomer):
    assert "did you mean 'status'?" in newcomer.error("staus x", 2)


def test_every_command_has_help(newcomer):
    def walk(command, line):
        assert command.help, line
        assert f"Usage: raygate{line}" in newcomer(f"{line} --help").stdout
        context = click.Context(command)
        for name in command.list_commands(context) if isinstance(command, click.Group) else ():
            walk(command.get_command(context, name), f"{line} {name}")

    walk(raygate, "")


_WITHOUT_EXTRAS = """
import importlib.metadata as metadata, json, sys
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

def closure(name, extras):
    yield canonicalize_name(name)
    for each in map(Requirement, metadata.requires(name) or ()):
        if not each.marker or any(each.marker.evaluate({"extra": extra}) for extra in ("", *extras)):
            yield from closure(each.name, each.extras)

base = set(closure("raygate", ()))
modules = metadata.packages_distributions().items()
print(json.dumps([module for module, owners in modules if not base & set(map(canonicalize_name, owners))]))
"""
_HIDING = """
import json, sys
sys.modules.update(dict.fromkeys(set(json.loads(sys.argv.pop(1))) - set(sys.modules)))
from raygate.cli import main
main()
"""


def test_the_base_install_is_enough_for_a_gateway_elsewhere(cli, newcomer):
    hidden = subprocess.check_output([sys.executable, "-c", _WITHOUT_EXTRAS], text=True)
    assert {"ray", "fastapi", "psutil", "jsonschema"} <= set(json.loads(hidden))

    def run(user, *words):
        command, environment = [sys.executable, "-c", _HIDING, hidden, *words], clean_environment(**user.variables)
        return subprocess.run(command, cwd=user.folder, env=environment, capture_output=True, text=True)

    cli.write("job.yaml", "{command: 'true', id: light}")
    for words in (["--help"], ["run", "-d", "-f", "job.yaml"], ["status", "light"]):
        assert (done := run(cli, *words)).returncode == 0, done.stderr
    assert "pip install '.[local]'" in run(newcomer, "run", "true").stderr
    assert "pip install '.[server]'" in run(newcomer, "server").stderr


def test_status_imports_nothing_heavy(cli):
    cli("run -d --id quick true")
    cli.variables["PYTHONPROFILEIMPORTTIME"] = "1"
    with cli.start("status quick") as status:
        imported = {line.rpartition("|")[2].strip().partition(".")[0] for line in status.stderr}
        assert status.wait() == 0
    assert "click" in imported
    assert not imported & {"ray", "pydantic", "yaml", "rich", "pathspec", "asyncio", "fastapi", "sqlalchemy", "tarfile"}
