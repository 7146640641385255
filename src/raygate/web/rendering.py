"""The templates, and how values read in them."""

import json
import re
import secrets
from datetime import UTC, datetime
from importlib.metadata import version
from urllib.parse import quote

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup, escape

from raygate.domain.quantities import format_amount, format_bytes, format_duration, format_resources
from raygate.web.assets import EDITION


def segment(name: str) -> str:
    """A name as one part of a path."""
    return quote(name, safe="")


def elapsed(start: datetime, end: datetime | None = None) -> str:
    return format_duration(max(((end or datetime.now(UTC)) - start).total_seconds(), 0))


def _relative(moment: datetime) -> str:
    seconds = (datetime.now(UTC) - moment).total_seconds()
    for size, unit in ((86400, "d"), (3600, "h"), (60, "m"), (1, "s")):
        if abs(seconds) >= size:
            amount = f"{int(abs(seconds) / size)}{unit}"
            return f"{amount} ago" if seconds > 0 else f"in {amount}"
    return "now"


def _with_code(message: str) -> Markup:
    """A message is written for a terminal, with commands between backticks."""
    return Markup(re.sub(r"`([^`\n]+)`", r"<code>\1</code>", str(escape(message))))


def indented_json(value: object) -> str:
    return json.dumps(value, indent=2, ensure_ascii=False)


_environment = Environment(
    loader=PackageLoader("raygate.web"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_environment.globals |= {"edition": EDITION, "version": version("raygate"), "amount": format_amount}
_environment.globals["random_key"] = secrets.token_urlsafe
_environment.filters |= {
    "bytes": format_bytes,
    "code": _with_code,
    "duration": format_duration,
    "elapsed": elapsed,
    "json": indented_json,
    "relative": _relative,
    "resources": format_resources,
    "segment": segment,
}


def render(template: str, **values: object) -> bytes:
    # A job's JSON may hold half of a surrogate pair.
    return _environment.get_template(template).render(values).encode(errors="replace")
