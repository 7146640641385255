"""Decides whether unquoted text in a YAML file or a CSV cell is a number."""

import math
import re

NUMBER = re.compile(r"[-+]?((0|[1-9][0-9]*)(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?")
"""Matches a decimal number without a leading zero, since 007 may be a code."""

_LONGEST = 1000
_PHONE_OR_HASH = re.compile(r"\+[0-9]{7,}|(?=.{7})[0-9]+e[0-9]+")
_VERSION = re.compile(r"[1-9][0-9]*\.[1-9]0")
_VERSION_NAME = re.compile(r"version|python|release", re.IGNORECASE)


def parse_number(text: str) -> int | float:
    """Convert text that matches NUMBER to an int or a float. Raise ValueError if that would change its value."""
    if len(text) > _LONGEST:
        raise ValueError(f"the number {text[:40]}... has more than {_LONGEST} digits")
    if text.lstrip("+-").isdecimal():
        return int(text)
    number, (digits, has_exponent, _) = float(text), text.lower().partition("e")
    if math.isinf(number):
        raise ValueError(f"the number {text[:40]} is too large")
    if not number and digits.strip("+-.0"):
        raise ValueError(f"the number {text[:40]} is so small that it would become 0")
    if abs(number) >= 2**53 and not has_exponent and int(number) != int(digits.partition(".")[0]):
        raise ValueError(f"the number {text[:40]} would lose digits as a float")
    return number


def may_be_code(text: str) -> bool:
    """Return whether a number looks like a phone number or a commit's hash, such as +4930123456 or 1234e56."""
    return bool(_PHONE_OR_HASH.fullmatch(text))


def may_be_version(text: str, name: str, padded: bool = False) -> bool:
    """Return whether a number looks like a version that a float would change, as it changes 3.10 into 3.1.

    `name` is its key or column. `padded` says that its neighbours have as many decimals, as prices do.
    """
    if not re.fullmatch(r"[0-9]+\.[0-9]+0", text):
        return False
    return bool(_VERSION_NAME.search(name) or (_VERSION.fullmatch(text) and not padded))
