"""raygate login, logout, switch and env."""

import os
import shlex
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import click

from raygate.cli.client_options import client_options
from raygate.cli.connection import address_option, start_embedded_if_current
from raygate.cli.output import json_option, print_json, print_table, remark
from raygate.domain.errors import Invalid, RaygateError, Unauthenticated

if TYPE_CHECKING:
    from raygate.sdk.login.client_settings import ClientSettings
    from raygate.sdk.login.gateway import Login


@click.command()
@click.argument("url")
@click.option(
    "--ca-file",
    type=click.Path(exists=True, dir_okay=False, resolve_path=True, path_type=Path),
    envvar="RAYGATE_CA_FILE",
    help="The certificate of the private CA that signed the gateway's.",
)
@click.option("--device-code", is_flag=True, help="Only show the code and its address, and open no browser here.")
@click.option("--with-token", is_flag=True, help="Ask for a token, even if the gateway has single sign-on.")
@click.option("--project", metavar="NAME", envvar="RAYGATE_PROJECT", help="The project to act in, if you have several.")
@click.option(
    "--name", metavar="NAME", help="For `raygate switch`. By default the gateway's host, with a token's project."
)
@client_options
def login(
    url: str,
    ca_file: Path | None,
    device_code: bool,
    with_token: bool,
    project: str | None,
    name: str | None,
    settings: "ClientSettings",
) -> None:
    """Sign in to a gateway, and make it the current one.

    A token comes from RAYGATE_TOKEN or stdin, and may be a CI system's OpenID Connect token. Without one, you sign in
    through a browser if the gateway has single sign-on, and are asked for a token if not.

    The login is kept in RAYGATE_HOME, in a file that only you can read. Earlier ones stay for `raygate switch`.
    """
    from raygate.cli.access.credentials import sign_in
    from raygate.domain.names import check_name
    from raygate.sdk.login import logins
    from raygate.sdk.login.gateway import check_address, find_gateway

    if device_code and with_token:
        raise click.UsageError("give --device-code or --with-token, not both")
    address, name = check_address(url), name and logins.check_name(name)
    try:
        project = project and check_name(project)
    except ValueError as mistake:
        raise Invalid(f"--project: {mistake}") from None
    draft = replace(find_gateway(address, "none", ca_file, **settings), project=project)
    gateway, me = sign_in(draft, with_token=with_token, device_code=device_code)
    name = name or logins.name_for(address, None if gateway.renews else me.project)
    gateway = replace(gateway, name=logins.check_name(name), project=me.project)
    logins.make_current(gateway)
    remark(f"logged in to {address} as {me.user} ({me.role} of project {me.project})")
    if address.startswith("http:") and not gateway.is_loopback:
        remark("this address has no TLS, so the token crosses the network in clear")
    if not gateway.verify:
        remark("the gateway's certificate is not verified, so anyone on the way can read the token")
    remark_on_overrides(gateway)


def remark_on_overrides(login: "Login") -> None:
    """Warn if an environment variable overrides this login."""
    from raygate.sdk.login import logins

    if variable := logins.overriding_variable(login):
        remark(f"{variable} is set to something else and goes first; unset it to use this login")


@click.command()
@click.argument("name", required=False)
@click.option("--all", "everywhere", is_flag=True, help="Every saved login.")
def logout(name: str | None, everywhere: bool) -> None:
    """Forget the current login, or the one called NAME.

    A single sign-on ends at the gateway too, with all its tokens. Any other token stays valid until it is revoked.
    """
    from raygate.sdk.login import logins, oidc, renewal
    from raygate.sdk.login.gateway import forget_login

    try:
        current = logins.current()
    except Invalid:
        forget_login()
        remark("removed the saved login, which could not be read")
        current = None
    leaving = logins.every() if everywhere else [logins.find(name)] if name else [current] if current else []
    for each in leaving:
        if each.renews:
            try:
                oidc.sign_out(each)
            except Unauthenticated:
                pass  # The sign-in has ended already.
            except RaygateError as error:
                remark(f"{error}\nThe sign-in has not ended there; `raygate user logout` ends all of yours.")
            renewal.forget_tokens(each)
        logins.forget(each)
        remark(f"logged out of {each.name}")
    if not leaving:
        remark("no login is current" if logins.every() else "no login was saved")
    if others := logins.every():
        remark(f"still saved, for `raygate switch`: {', '.join(each.name for each in others)}")


@click.command()
@click.argument("name", required=False)
@json_option
def switch(name: str | None, as_json: bool) -> None:
    """Make the saved login NAME the current one. Without NAME, list them."""
    from raygate.sdk.login import logins

    if name:
        logins.make_current(chosen := logins.find(name))
        remark(f"switched to {name}")
        remark_on_overrides(chosen)
        return
    current, saved = logins.current(), sorted(logins.every(), key=lambda each: each.name)
    facts = [
        {"current": each == current, "name": each.name, "gateway": each.address, "project": each.project}
        for each in saved
    ]
    rows = (["*" if each == current else "", each.name, each.project, each.address] for each in saved)
    print_json(facts) if as_json else print_table(["", "NAME", "PROJECT", "GATEWAY"], rows, empty="no login is saved")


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

    After a single sign-on the token is a new one, which lasts 12 hours unless the gateway says otherwise.
    """
    from raygate.cli.access import old_ray
    from raygate.domain.quantities import format_duration
    from raygate.sdk.login.gateway import find_gateway
    from raygate.sdk.login.oidc import for_rays_clients

    start_embedded_if_current(address, create=True)
    gateway, made = for_rays_clients(find_gateway(address))
    variables = {
        "RAYGATE_ADDRESS": gateway.address,
        "RAYGATE_TOKEN": gateway.token,
        "RAY_API_SERVER_ADDRESS": gateway.address,
        "RAY_DASHBOARD_ADDRESS": gateway.address,
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": gateway.token,
    }
    if made:
        del variables["RAYGATE_TOKEN"]  # So that `raygate` goes on renewing its own.
        remark(f"this token is for project {made.project}, and lasts {format_duration(made.expires_in)}")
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
