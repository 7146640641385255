"""The links that a job's code leaves for its readers, such as to its run in an experiment tracker."""

import contextlib
from typing import Annotated
from urllib.parse import urlsplit

from pydantic import Field, field_validator

from raygate.domain.model import Model

MOST_LINKS = 20


class JobLink(Model):
    """A named web address that a job's code has reported."""

    name: Annotated[str, Field(min_length=1, max_length=100)]
    url: Annotated[str, Field(max_length=2000)]

    @field_validator("name")
    @classmethod
    def _one_line(cls, name: str) -> str:
        if not name.strip() or not name.isprintable():
            raise ValueError("a link's name is one line of printable text")
        return name

    @field_validator("url")
    @classmethod
    def _of_the_web(cls, url: str) -> str:
        """Check that a link is an HTTP or HTTPS URL, and remove its credentials, which a tracker's URL often has."""
        with contextlib.suppress(ValueError):
            parts = urlsplit(url)
            if (
                parts.scheme in ("http", "https")
                and parts.hostname
                and url.isprintable()
                and not {" ", "\\"} & set(url)
            ):
                return parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl()
        raise ValueError("a link begins with http:// or https:// and a host, and has no spaces")
