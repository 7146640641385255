"""The gateway as a client of an OpenID Connect provider."""

import asyncio
import contextlib
import json
import math
import re
import secrets
import ssl
import time
from collections.abc import AsyncIterator, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import httpx2
from authlib.integrations.base_client import OAuthError
from authlib.integrations.httpx_client import AsyncOAuth2Client
from joserfc import errors, jws, jwt
from joserfc.jwk import KeySet

from raygate.domain.access.oidc import Sso, check_provider_url, is_loopback
from raygate.domain.errors import Unauthenticated, Unavailable
from raygate.secret_files import read_secret

_TIMEOUT = 10
_KEYS_KEPT = 300
_SHORTEST_REFETCH = 1.0
_CLOCK_SKEW = 60
_LONGEST_TOKEN = 64 * 2**10
_LARGEST_ANSWER = 2**20
_SCOPES = ("profile", "email", "groups", "offline_access")
_REFUSALS = ("invalid_grant", "access_denied")
# Dex answers invalid_request to a revoked or expired refresh token, and Entra ID interaction_required.
_REFRESH_REFUSALS = (*_REFUSALS, "invalid_request", "interaction_required")
_NOT_ABOUT_THE_PERSON = (
    *("invalid_client", "unauthorized_client", "unsupported_grant_type", "invalid_scope"),
    *("server_error", "temporarily_unavailable", "slow_down"),
)
# Only signatures by a private key. With HS256, whoever knows a public key could sign.
_ALGORITHMS = [*(f"{kind}{bits}" for kind in ("RS", "PS", "ES") for bits in (256, 384, 512)), "Ed25519"]
_SIGNATURES = jws.JWSRegistry(algorithms=_ALGORITHMS, strict_check_header=False)
_CLAIM_FAULTS = {"iss": "its issuer is wrong", "aud": "its audience is wrong", "nonce": "it is for another sign-in"}


class Refused(Unauthenticated):
    """The provider does not honour a code or a refresh token."""


class Unconfirmed(Unauthenticated):
    """The provider is up and will not refresh a person, but does not say that this is for good."""


@dataclass(frozen=True, kw_only=True)
class Authorization:
    """The values that a sign-in must remember until the browser is back from the provider."""

    redirect_url: str
    state: str = field(default_factory=partial(secrets.token_urlsafe, 24))
    nonce: str = field(default_factory=partial(secrets.token_urlsafe, 24))
    verifier: str = field(default_factory=partial(secrets.token_urlsafe, 48), repr=False)


def issuer_named_in(token: str) -> object:
    """Return the issuer that a token names, without verifying anything."""
    with _refusing():
        if len(token) > _LONGEST_TOKEN:
            raise ValueError
        return json.loads(jws.extract_compact(token.encode(), registry=_SIGNATURES).payload)["iss"]


def error_code(said: object) -> str:
    """Return an OAuth error's code. Its description is left out, since it may quote a token or be anybody's words."""
    return said if isinstance(said, str) and re.fullmatch(r"[a-z_]{1,40}", said) else "an error"


class Provider:
    """One issuer, with its discovery document and its keys, which are kept for five minutes."""

    def __init__(self, issuer: str, ca_file: Path | None) -> None:
        self._issuer = issuer
        self._ca_file = ca_file
        self._tls: ssl.SSLContext | None = None
        self._document: dict[str, Any] = {}
        self._keys = KeySet([])
        self._fetched_at = self._tried_at = -math.inf
        self._fetching = asyncio.Lock()

    async def authorization_url(self, sso: Sso, asked: Authorization) -> str:
        await self._discover()
        listed = self._document.get("scopes_supported") or _SCOPES
        scopes = [scope for scope in _SCOPES if scope in listed] if sso.scopes is None else sso.scopes
        async with self._client(sso) as client:
            url, _ = client.create_authorization_url(
                check_provider_url(self._document["authorization_endpoint"]),
                asked.state,
                asked.verifier,
                redirect_uri=asked.redirect_url,
                scope=list(dict.fromkeys(["openid", *scopes])),
                nonce=asked.nonce,
                **sso.parameters,
            )
        return url

    async def redeem(self, sso: Sso, asked: Authorization, code: str) -> tuple[dict[str, Any], str | None]:
        """Return the claims of the person whom a code stands for, and the refresh token if there is one."""
        await self._discover()
        async with self._client(sso) as client:
            answer = await client.fetch_token(
                check_provider_url(self._document["token_endpoint"]),
                grant_type="authorization_code",
                code=code,
                code_verifier=asked.verifier,
                redirect_uri=asked.redirect_url,
            )
        claims = await self.verify(answer.get("id_token"), [sso.client_id], asked.nonce)
        return claims | await self._user_info(answer, claims["sub"]), answer.get("refresh_token")

    async def refresh(self, sso: Sso, refresh_token: str) -> Mapping[str, Any]:
        """Return the provider's new tokens. Raises Refused or Unconfirmed if it does not vouch for the person."""
        await self._discover()
        async with self._client(sso) as client:
            client.register_compliance_hook("refresh_token_response", _check_refresh)
            return dict(await client.refresh_token(check_provider_url(self._document["token_endpoint"]), refresh_token))

    async def claims_after_refresh(self, sso: Sso, answer: Mapping[str, Any], subject: str) -> dict[str, Any]:
        claims = await self.verify(answer["id_token"], [sso.client_id]) if "id_token" in answer else {"sub": subject}
        if claims["sub"] != subject:
            raise Unauthenticated("the identity token was refused: it is for somebody else")
        return claims | await self._user_info(answer, subject)

    async def verify(self, token: object, audiences: list[str], nonce: str | None = None) -> dict[str, Any]:
        """Return the claims of an identity token. Raises Unauthenticated unless it is this issuer's and in date."""
        with _refusing():
            if not isinstance(token, str) or len(token) > _LONGEST_TOKEN:
                raise ValueError
            header = jws.extract_compact(token.encode(), registry=_SIGNATURES).headers()
            if header["alg"] not in _ALGORITHMS:
                raise errors.UnsupportedAlgorithmError
        await self._discover()
        if all(key.kid != header.get("kid") for key in self._keys):
            await self._discover(since=time.monotonic())
        expected: dict[str, jwt.ClaimsOption] = {
            "iss": {"essential": True, "value": self._issuer},
            "aud": {"essential": True, "values": audiences},
            "sub": {"essential": True},
            "exp": {"essential": True},
        }
        if nonce:
            expected |= {"nonce": {"essential": True, "value": nonce}, "azp": {"values": audiences}}
        with _refusing():
            claims = jwt.decode(token, self._keys, registry=_SIGNATURES).claims
            jwt.JWTClaimsRegistry(None, _CLOCK_SKEW, **expected).validate(claims)
            if len(claims["sub"]) > 255 or not claims["sub"].isprintable():
                raise errors.InvalidClaimError("sub")
        return claims

    async def _user_info(self, answer: Mapping[str, Any], subject: str) -> dict[str, Any]:
        """Fetch a person's claims from the user info endpoint, since many providers give the groups only there."""
        if not (url := self._document.get("userinfo_endpoint")):
            return {}
        async with self._talking():
            claims = await self._get(url, {"Authorization": f"Bearer {answer['access_token']}"})
        if claims.get("sub") != subject:
            raise Unauthenticated("the provider's user info is for somebody else than its identity token")
        return claims

    async def _discover(self, since: float | None = None) -> None:
        """Fetch the document and the keys, unless that was begun after `since`, or else in the last five minutes."""
        since = time.monotonic() - _KEYS_KEPT if since is None else since
        if self._fetched_at >= since:
            return
        async with self._talking(), self._fetching:
            if self._fetched_at >= since:
                return
            # Anybody can send a token with an unknown key, and that must not flood the provider.
            await asyncio.sleep(max(0, self._tried_at + _SHORTEST_REFETCH - time.monotonic()))
            self._tried_at = time.monotonic()
            document = await self._get(f"{self._issuer.rstrip('/')}/.well-known/openid-configuration")
            if document["issuer"] != self._issuer:
                named = str(document["issuer"])[:200]
                raise Unavailable(f"the provider at {self._issuer} calls itself {named}; the `issuer` must equal that")
            keys: Any = await self._get(document["jwks_uri"])
            self._document, self._keys, self._fetched_at = document, KeySet.import_key_set(keys), self._tried_at

    async def _get(self, url: str, headers: dict[str, str] | None = None) -> dict[str, Any]:
        async with (
            httpx2.AsyncClient(**await self._connection()) as client,
            client.stream("GET", check_provider_url(url), headers=headers) as response,
        ):
            body = bytearray()
            async for chunk in response.raise_for_status().aiter_bytes():
                body += chunk
                if len(body) > _LARGEST_ANSWER:
                    raise ValueError
        return {**json.loads(body)}

    @contextlib.asynccontextmanager
    async def _client(self, sso: Sso) -> AsyncIterator[AsyncOAuth2Client]:
        secret = await asyncio.to_thread(_client_secret, sso.client_secret_file) if sso.client_secret_file else None
        methods = self._document.get("token_endpoint_auth_methods_supported") or ["client_secret_basic"]
        method = "client_secret_basic" if "client_secret_basic" in methods else "client_secret_post"
        options: dict[str, Any] = await self._connection() | {
            "token_endpoint_auth_method": method if secret else "none"
        }
        async with (
            self._talking(),
            AsyncOAuth2Client(sso.client_id, secret, code_challenge_method="S256", **options) as client,
        ):
            yield client

    async def _connection(self) -> dict[str, Any]:
        self._tls = self._tls or await asyncio.to_thread(_tls_context, self._ca_file)
        return {"verify": self._tls, "timeout": _TIMEOUT, "trust_env": not is_loopback(self._issuer)}

    @contextlib.asynccontextmanager
    async def _talking(self) -> AsyncIterator[None]:
        """Bound the block's time, and turn whatever goes wrong with the provider into an error of ours."""
        try:
            async with asyncio.timeout(_TIMEOUT):
                yield
                return
        except OAuthError as error:
            if error.error in _REFUSALS:
                raise Refused(f"the provider refused the sign-in ({error.error}); sign in again") from None
            problem = f"answered {error_code(error.error)}; an operator should check the client's id and secret"
        except httpx2.HTTPStatusError as error:
            problem = f"answered {error.response.status_code} at {error.request.url.path}; try again later"
        except (httpx2.HTTPError, TimeoutError) as error:
            cause = str(error) if isinstance(error, httpx2.ConnectError) else "no answer"
            problem = f"cannot be reached ({cause}); try again later"
        except (ValueError, KeyError, TypeError, RecursionError, httpx2.InvalidURL, errors.JoseError):
            problem = "does not answer as OpenID Connect over TLS requires; an operator should check the issuer"
        raise Unavailable(f"the provider {self._issuer} {problem}")


def _check_refresh(response: httpx2.Response) -> httpx2.Response:
    """Raise if the answer to a refresh is an error about the person, and not about the gateway or the provider."""
    try:
        status, code = response.status_code, error_code(response.json()["error"])
    except (ValueError, KeyError, TypeError):
        return response
    is_rejected = status in (400, 401, 403) and code not in _NOT_ABOUT_THE_PERSON
    if is_rejected and code in _REFRESH_REFUSALS:
        raise Refused(f"the provider refused the refresh token ({code})")
    # Dex answers the second when its directory has lost the person, and also when that directory is down.
    if is_rejected or (status, code) == (500, "invalid_request"):
        raise Unconfirmed(f"the provider answered {status} {code}")
    return response


@contextlib.contextmanager
def _refusing() -> Iterator[None]:
    try:
        yield
        return
    except errors.ExpiredTokenError:
        fault = "it has expired"
    except errors.MissingClaimError as error:
        fault = f"it lacks the claim {error.claim}"
    except errors.InvalidClaimError as error:
        fault = _CLAIM_FAULTS.get(error.claim, f"its claim {error.claim} is not valid")
    except errors.UnsupportedAlgorithmError:
        fault = "its algorithm is not allowed"
    except (errors.BadSignatureError, errors.InvalidKeyIdError, errors.InvalidKeyTypeError):
        fault = "its signature is not by one of the issuer's keys"
    except (errors.JoseError, ValueError, KeyError, TypeError, AttributeError, RecursionError):
        fault = "it is not a well-formed JWT"
    raise Unauthenticated(f"the identity token was refused: {fault}")


def _client_secret(path: Path) -> str:
    try:
        return read_secret(path)
    except OSError as error:
        raise Unavailable(f"the gateway cannot read sso.client_secret_file: {error.strerror}") from None


def _tls_context(ca_file: Path | None) -> ssl.SSLContext:
    context = ssl.create_default_context()
    if ca_file:
        try:
            context.load_verify_locations(ca_file)
        except OSError as error:
            raise Unavailable(f"the gateway cannot read certificates from sso.ca_file: {error.strerror}") from None
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT  # Python 3.13's default, which many private CAs fail.
    return context
