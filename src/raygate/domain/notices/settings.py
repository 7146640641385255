"""The parts of the configuration that are about notices."""

import re
from ipaddress import ip_network
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from raygate.domain.model import Model, ShortText

_MAIL_ADDRESS = re.compile(r"[\w+'-]+(\.[\w+'-]+)*@[a-z0-9-]+(\.[a-z0-9-]+)*", re.ASCII | re.IGNORECASE)


def check_mail_address(address: str) -> str:
    if len(address) > 254 or not _MAIL_ADDRESS.fullmatch(address):
        raise ValueError("a mail address is written like name@example.com, in ASCII and with nothing around it")
    return address


def _check_network(network: str) -> str:
    try:
        return str(ip_network(network.strip(), strict=False))
    except ValueError:
        raise ValueError(f"{network[:60]!r} is not a network; write it like 10.1.0.0/16, or give one address") from None


class Notices(Model):
    allowed_networks: list[Annotated[str, AfterValidator(_check_network)]] = []
    """The private, loopback or link-local networks that channels may point to, such as 10.1.0.0/16."""


class Smtp(Model):
    """The mail server through which notices are sent."""

    host: ShortText
    """The mail server's host name."""
    port: int = Field(587, gt=0, le=65535)
    """The mail server's port."""
    security: Literal["starttls", "tls", "none"] = "starttls"
    """How the connection is encrypted: after STARTTLS, with TLS from the start, or not at all."""
    sender: Annotated[str, AfterValidator(check_mail_address)]
    """The address that mail comes from."""
    username: ShortText | None = None
    """The user to log in as, if the server needs a login."""
    password_file: Path | None = None
    """A file that holds that user's password."""

    @model_validator(mode="after")
    def _whole_login(self) -> Self:
        if (self.username is None) != (self.password_file is None):
            raise ValueError("give both username and password_file, or neither")
        return self
