"""Puts what happens to apps on the stream of events."""

import logging
import re

from raygate.domain.apps.records import AppVersion
from raygate.domain.events import Subject
from raygate.store.db.database import Tx
from raygate.store.jobs import events

ERROR_LINE = re.compile(r"^[\w.]+(?:Error|Exception): .*", re.MULTILINE)
_LONGEST_PROBLEM = 500


def report(tx: Tx, version: AppVersion, what: str, message: str) -> None:
    """Emit the event app.WHAT."""
    events.emit(tx, _subject(version), what, f"app {version.name} {message}", level=logging.INFO)


def report_problem(tx: Tx, version: AppVersion, what: str, problem: str) -> None:
    """Emit the event app.WHAT with one line of the problem: a traceback's error, or else its first line."""
    line = (ERROR_LINE.findall(problem) or [problem.strip().partition("\n")[0] or "Serve gave no reason"])[-1]
    events.emit(tx, _subject(version), what, f"app {version.name}: {line[:_LONGEST_PROBLEM]}")


def _subject(version: AppVersion) -> Subject:
    return Subject(project=version.project, kind="app", name=version.name, user=version.user)
