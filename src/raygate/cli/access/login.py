"""raygate login, logout and env."""

import os
import shlex
from pathlib import Path
from typing import TYPE_CHECKING

import click

from raygate.cli.access.access import read_hidden
from raygate.cli.client_options import client_options
from raygate.cli.connection import address_option, start_embedded_if_current
from raygate.cli.output import json_option, print_json, remark
from raygate.domain.errors import Invalid

if TYPE_CHECKING:
    from raygate.sdk.client_settings import ClientSettings


@click.command()
@click.argument("url")
@click.option(
    "--ca-file",
    type=click.Path(exists=True, dir_okay=False, resolve_path=True, path_type=Path),
    envvar="RAYGATE_CA_FILE",
    help="The certificate of the private CA that signed the gateway's.",
)
@client_options
def login(url: str, ca_file: Path | None, settings: "ClientSettings") -> None:
    """Check a token, and save it with the gateway's address.

    The token comes from RAYGATE_TOKEN, or else from stdin or a hidden prompt. It is kept in RAYGATE_HOME, in a file
    that only you can read.
    """
    from raygate.sdk.client import Client
    from raygate.sdk.gateway import check_address, environment_token, find_gateway, save_login

    address = check_address(url)
    if not (token := environment_token(address) or read_hidden("Token").strip()):
        raise Invalid("no token came on standard input; pipe it in, or set RAYGATE_TOKEN")
    gateway = find_gateway(address, token, ca_file, **settings)
    with Client(address, token, ca_file=ca_file, **settings) as client:
        me = client.me()
    save_login(gateway)
    remark(f"logged in to {address} as {me.user} ({me.role} of project {me.project})")
    if address.startswith("http:") and not gateway.is_loopback:
        remark("this address has no TLS, so the token crosses the network in clear")
    if not gateway.verify:
        remark("the gateway's certificate is not verified, so anyone on the way can read the token")
    if os.environ.get("RAYGATE_ADDRESS", address).rstrip("/") != address:
        remark("RAYGATE_ADDRESS names another gateway and goes first; unset it to use this login")


@click.command()
def logout() -> None:
    """Forget the saved login. Its token stays valid until it is revoked."""
    from raygate.sdk.gateway import forget_login

    remark("logged out" if forget_login() else "no login was saved")


@click.command()
@address_option
@json_option
def env(address: str | None, as_json: bool) -> None:
    """Print exports that point Ray's tools at the current gateway.

    \b
      eval "$(raygate env)"
      ray job submit --working-dir . -- python train.py

    They hold your token. RAY_ADDRESS is left alone, so a plain ray.init() works as before. If the `ray` on your PATH
    is older than 2.52, a shell function of that name sets it for `ray job` only. If no gateway is set up, the embedded
    one is started.
    """
    from raygate.cli.access import old_ray
    from raygate.sdk.gateway import find_gateway

    start_embedded_if_current(address, create=True)
    gateway = find_gateway(address)
    variables = {
        "RAYGATE_ADDRESS": gateway.address,
        "RAYGATE_TOKEN": gateway.token,
        "RAY_API_SERVER_ADDRESS": gateway.address,
        "RAY_DASHBOARD_ADDRESS": gateway.address,
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": gateway.token,
    }
    old_version = old_ray.version_on_path()
    if old_version or gateway.proxy_headers or old_ray.headers_hold_a_token():
        variables["RAY_JOB_HEADERS"] = old_ray.job_headers(gateway.token, gateway.proxy_headers)
    if not gateway.verify:
        remark("the gateway's certificate is not verified, so give `ray job` the option --verify false")
    if old_version:
        where = "give `ray job`" if as_json else "`ray job` finds the gateway in this shell only; in a script, give it"
        remark(f'with Ray {old_version}, {where} --address "$RAYGATE_ADDRESS"')
        remark('and give JobSubmissionClient that address and headers=json.loads(os.environ["RAY_JOB_HEADERS"])')
    if gateway.ca_file:
        variables["RAYGATE_CA_FILE"] = gateway.ca_file
        ca_file = shlex.quote(gateway.ca_file)
        remark(f"the gateway has a private CA, so give `ray job` the option --verify {ca_file}")
        remark(f"and give `serve` the variable REQUESTS_CA_BUNDLE={ca_file}")
    if gateway.is_loopback and any(os.environ.get(name) for name in ("http_proxy", "HTTP_PROXY", "ALL_PROXY")):
        from urllib.parse import urlsplit

        direct = (os.environ.get("no_proxy") or os.environ.get("NO_PROXY") or "").split(",")
        hosts = dict.fromkeys(filter(None, [*direct, urlsplit(gateway.address).hostname]))
        variables["no_proxy"] = "*" if "*" in hosts else ",".join(hosts)
    if as_json:
        print_json(variables)
    else:
        click.echo("\n".join(f"export {name}={shlex.quote(value)}" for name, value in variables.items()))
        if old_version:
            click.echo(old_ray.SHELL_FUNCTION)
