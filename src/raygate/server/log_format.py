"""The server's own log, as logfmt: one line of key=value pairs for each record."""

import json
import logging
import re
from datetime import UTC, datetime

from raygate.domain.masking import mask_text

_FIELDS = ("project", "job", "attempt", "state", "cluster", "event", "subject")
_BARE = re.compile(r"[\w.:/@+-]+", re.ASCII)


class _Logfmt(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        at = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        pairs = {"time": at, "level": record.levelname.lower(), "msg": record.getMessage()}
        pairs |= {field: str(getattr(record, field)) for field in _FIELDS if hasattr(record, field)}
        line = " ".join(f"{key}={text if _BARE.fullmatch(text) else json.dumps(text)}" for key, text in pairs.items())
        text = f"{line}\n{self.formatException(record.exc_info)}" if record.exc_info else line
        # Libraries quote URLs, credentials included, in their warnings and exceptions.
        return mask_text(text, ()) if record.levelno >= logging.WARNING else text


def start_logging() -> None:
    """Send the server's log to stderr, as logfmt."""
    handler = logging.StreamHandler()
    handler.setFormatter(_Logfmt())
    logging.basicConfig(level=logging.WARNING, handlers=[handler])
    logging.getLogger("raygate").setLevel(logging.INFO)
    # The gateway cuts streams on purpose.
    logging.getLogger("uvicorn.error").addFilter(lambda record: "without completing response" not in str(record.msg))
