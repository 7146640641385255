"""The settings of single sign-on, and the roles that its grants give."""

import ipaddress
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from raygate.domain.errors import Forbidden
from raygate.domain.model import Duration, Model, Name, ShortText, Text
from raygate.domain.states import Role

Claims = Mapping[str, Any]

_CI_USER = "ci"
_PERSONS_NAME = re.compile(r"[\w.@+'-]{1,100}")
_OWN_PARAMETERS = re.compile(r"client_id|code_\w+|nonce|redirect_uri|response_(type|mode)|scope|state|url")


def is_loopback(url: str) -> bool:
    host = urlsplit(url).hostname or ""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def check_provider_url(url: str) -> str:
    """Return the URL of an OIDC provider, or raise ValueError if it is neither HTTPS nor HTTP on loopback."""
    parts = urlsplit(url)
    if not parts.hostname or parts.scheme not in (("https", "http") if is_loopback(url) else ("https",)):
        raise ValueError("a provider's address starts with https://; only one on loopback may do without TLS")
    return url


def _claim_text(value: object) -> object:
    """Return a claim with a number or a boolean turned into text.

    Providers differ in which claims they quote, and so do YAML files.
    """
    return str(value).lower() if isinstance(value, int) else value


Issuer = Annotated[ShortText, AfterValidator(check_provider_url)]
_ClaimValue = Annotated[ShortText, BeforeValidator(_claim_text, json_schema_input_type=str | int | bool)]


class Grant(Model):
    """A rule that gives a role in a project to whoever has the group and all of the claims."""

    group: _ClaimValue | None = None
    """The provider's group whose members get the role."""
    claims: dict[ShortText, _ClaimValue] = {}
    """The claims to require. Each value must equal the token's claim of that name, or be in it if that is a list."""
    project: Name = "default"
    """The project in which the role is given."""
    role: Annotated[Role, BeforeValidator(lambda word: word.lower() if isinstance(word, str) else word)] = Role.MEMBER
    """The role to give."""
    issuer: Issuer | None = None
    """The issuer URL of a CI system that signs its own tokens; `sso.issuer` by default."""
    audience: ShortText | None = None
    """The `aud` claim that a CI system's token must have; `sso.client_id` by default."""
    # With the length in the pattern, Pydantic's compiled form of it would take 9 MiB.
    user: str = Field(_CI_USER, pattern=r"^[\w.@+-]+$", max_length=100)
    """The user name under which a CI system's token acts."""

    @model_validator(mode="after")
    def _names_somebody(self) -> Self:
        if not (self.group or self.claims):
            raise ValueError("a grant needs a group or claims")
        if self.group and (self.issuer or self.audience or self.user != _CI_USER):
            raise ValueError("issuer, audience and user are for a CI system's token, and go with claims, not a group")
        return self

    def has_claims_of(self, claims: Claims) -> bool:
        """Return whether a token's claims include every claim that this grant requires."""
        return all(_includes(claims.get(name), value) for name, value in self.claims.items())


class Sso(Model):
    """Single sign-on through an OpenID Connect provider."""

    issuer: Issuer
    """The provider's issuer URL, exactly as its tokens give it."""
    client_id: ShortText
    """The id under which the gateway is registered with the provider."""
    client_secret_file: Path | None = None
    """A file that contains the client secret. Without one, the gateway is a public client."""
    ca_file: Path | None = None
    """The certificates of private CAs to trust for issuers, besides the system's."""
    redirect_url: str | None = Field(None, pattern=r"^https?://\S+/sso/callback$")
    """Where the provider sends the browser back; set it behind a proxy.

    By default, /sso/callback at the address that the browser used.
    """
    scopes: list[ShortText] | None = None
    """The scopes to ask for. By default, those of profile, email, groups and offline_access that the provider lists."""
    parameters: dict[ShortText, Text] = {"prompt": "consent"}
    """Extra parameters of the authorization request. The standard requires the default value for a refresh token."""
    user_claim: ShortText = "email"
    """The claim that becomes a person's user name."""
    groups_claim: ShortText = "groups"
    """The claim that lists a person's groups."""
    grants: list[Grant] = []
    """The rules that give roles. The first that matches a person names their default project."""
    contact: ShortText = "an operator of this gateway"
    """Whom a person without a grant is told to ask for access."""
    recheck: Duration = Field(600, gt=0)
    """How often the gateway asks the provider whether each person still has access."""
    token_lifetime: Duration = Field(3600, gt=0)
    """How long the token that the CLI renews stays valid. The same goes for a CI system's token."""
    session_lifetime: Duration = Field(12 * 3600, gt=0)
    """How long a browser's session and the token of `raygate env` last.

    It is also how long a person's access outlasts the provider's last answer.
    """
    unattended_lifetime: Duration = Field(7 * 86400, gt=0)
    """How long a person's schedules, and tokens that admins made in their name, outlast the provider's last answer."""

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.recheck >= min(self.session_lifetime, self.unattended_lifetime):
            raise ValueError("recheck must be shorter than session_lifetime and unattended_lifetime")
        if taken := [name for name in self.parameters if _OWN_PARAMETERS.fullmatch(name)]:
            raise ValueError(f"the gateway sets the parameter {taken[0]} itself")
        return self

    def roles_of_person(self, claims: Claims) -> dict[str, Role]:
        """Return the highest role that these claims earn in each project, with the person's default project first."""
        groups = claims.get(self.groups_claim)
        return highest_roles(
            grant
            for grant in self.grants
            if (grant.issuer or self.issuer) == self.issuer
            and (not grant.group or _includes(groups, grant.group))
            and grant.has_claims_of(claims)
        )

    def exchange_grants(self, issuer: object) -> list[Grant]:
        """Return the grants under which this issuer's tokens may be exchanged for Raygate tokens."""
        return [grant for grant in self.grants if not grant.group and (grant.issuer or self.issuer) == issuer]

    def grants_to_audience(self, grants: Iterable[Grant], claims: Claims) -> list[Grant]:
        """Return those of the grants whose audience is in the token's `aud` claim."""
        return [grant for grant in grants if _includes(claims.get("aud"), grant.audience or self.client_id)]

    def name_of_person(self, claims: Claims) -> str:
        """Return a person's user name from their claims, in lower case.

        Raise Forbidden if the name is missing or malformed, or is an email address that the provider calls unverified.
        """
        name = claims.get(self.user_claim)
        if not isinstance(name, str) or not _PERSONS_NAME.fullmatch(name):
            raise Forbidden(f"the provider gave no {self.user_claim} that can name a user; ask {self.contact}")
        if self.user_claim == "email" and _claim_text(claims.get("email_verified")) == "false":
            raise Forbidden(f"the provider has not verified the address {name}; do so there, or ask {self.contact}")
        return name.lower()

    def no_grant(self, who: str) -> str:
        """Return the message that tells someone that they have no role in any project."""
        return f"{who} has no role in any project here; ask {self.contact} for access"


def highest_roles(grants: Iterable[Grant]) -> dict[str, Role]:
    """Return the highest role that these grants give in each project."""
    roles: dict[str, Role] = {}
    for grant in grants:
        if grant.role.covers(roles.get(grant.project, Role.VIEWER)):
            roles[grant.project] = grant.role
    return roles


def _includes(claim: object, wanted: str) -> bool:
    """Return whether a claim equals `wanted`, or contains it if the claim is a list."""
    return wanted in map(_claim_text, claim if isinstance(claim, list) else [claim])
