"""Makes one try at sending a notice. No message here repeats a channel's URL, or what its receiver wrote."""

import asyncio
import os
import socket
import ssl
import time
from typing import Any

import aiohttp

from raygate.domain.notices import addresses
from raygate.domain.notices.channels import Channel
from raygate.domain.notices.notice import Notice, mail, signature_headers, slack_body, webhook_body
from raygate.domain.notices.settings import Smtp
from raygate.domain.notices.views import ChannelKind
from raygate.features.notices import details
from raygate.secret_files import read_secret
from raygate.services.gateway import Gateway

TIMEOUT = 15.0
NO_MAIL_SERVER = "the gateway has no mail server; an operator must set `server.smtp`"


class NotSent(Exception):
    def __init__(self, problem: str, retry_after: float = 0) -> None:
        super().__init__(problem)
        self.retry_after = retry_after


async def send(gateway: Gateway, channel: Channel, notice: Notice) -> None:
    """Send a notice to a channel. Raises NotSent unless the receiver has taken it."""
    notice, allowed = await details.complete(gateway, notice), gateway.config.notices.allowed_networks
    hidden = gateway.vault.open(channel.sealed)
    try:
        async with asyncio.timeout(TIMEOUT):
            if channel.kind is ChannelKind.MAIL:
                await _mail(gateway.config.server.smtp, notice, channel.target.split(","))
            elif channel.kind is ChannelKind.SLACK:
                await _post(hidden["url"], slack_body(notice), {}, allowed)
            else:
                body = webhook_body(notice)
                await _post(
                    hidden["url"], body, signature_headers(notice, body, hidden["secret"], time.time()), allowed
                )
    except TimeoutError:
        raise NotSent(f"there was no answer within {TIMEOUT:g} s") from None


async def _post(url: str, body: bytes, headers: dict[str, str], allowed_networks: list[str]) -> None:
    refused = []

    def checked_socket(found: tuple[Any, ...]) -> socket.socket:
        # The address is checked as it is connected to, so a name cannot resolve to one and then to another.
        family, kind, protocol, _, (address, *_) = found
        if not addresses.is_allowed(address, allowed_networks):
            refused.append(address)
            raise PermissionError
        return socket.socket(family, kind, protocol)

    headers = headers | {"Content-Type": "application/json", "User-Agent": "Raygate"}
    try:
        async with (
            aiohttp.ClientSession(connector=aiohttp.TCPConnector(socket_factory=checked_socket)) as session,
            session.post(url, data=body, headers=headers, allow_redirects=False) as answer,
        ):
            status, wait = answer.status, answer.headers.get("Retry-After", "")
    except (aiohttp.ClientError, OSError, ValueError) as error:
        raise NotSent(addresses.refusal(refused[0]) if refused else _describe(error)) from None
    if 300 <= status < 400:
        raise NotSent(f"it answered {status}, and redirects are not followed; set the channel to the final URL")
    if not 200 <= status < 300:
        raise NotSent(f"it answered {status}", int(wait[:9]) if wait.isdecimal() else 0)


def _describe(error: Exception) -> str:
    if isinstance(error, aiohttp.ClientConnectorDNSError):
        return "its host name cannot be resolved"
    if isinstance(error, ssl.SSLCertVerificationError):
        return "its certificate is not trusted; SSL_CERT_FILE on the server can name a private CA"
    if isinstance(error, ssl.SSLError):
        return "the TLS handshake failed"
    if isinstance(error, OSError) and error.errno:
        return f"the connection failed: {os.strerror(error.errno)}"
    if isinstance(error, ValueError):
        return "its URL cannot be used; set the channel again"
    return "the connection broke, or the answer was not HTTP"


async def _mail(smtp: Smtp | None, notice: Notice, recipients: list[str]) -> None:
    import aiosmtplib

    if smtp is None:
        raise NotSent(NO_MAIL_SERVER)
    try:
        file = smtp.password_file
        password = await asyncio.to_thread(read_secret, file, errors="strict") if file else None
    except (OSError, UnicodeError):
        raise NotSent("`server.smtp.password_file` cannot be read as text") from None
    try:
        refused, _ = await aiosmtplib.send(
            mail(notice, smtp.sender, recipients),
            hostname=smtp.host,
            port=smtp.port,
            username=smtp.username,
            password=password,
            use_tls=smtp.security == "tls",
            start_tls=smtp.security == "starttls",
        )
    except aiosmtplib.SMTPRecipientsRefused as error:
        refused = {each.recipient: aiosmtplib.SMTPResponse(each.code, each.message) for each in error.recipients}
    except aiosmtplib.SMTPResponseException as error:
        raise NotSent(f"the mail server answered {error.code}") from None
    except (aiosmtplib.SMTPException, OSError, ValueError) as error:
        raise NotSent(f"the mail server cannot be used: {str(error)[:200]!r}") from None
    # An address that is refused for good is no reason to send the others the same mail again and again.
    for recipient, answer in refused.items():
        if answer.code < 500 or len(refused) == len(recipients):
            raise NotSent(f"the mail server answered {answer.code} for {recipient}")
