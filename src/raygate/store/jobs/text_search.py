"""Finding jobs by a part of their id, command or program, whatever its case."""

from functools import partial

from sqlalchemy import ColumnElement, Text, func, or_, text

from raygate.store.db.database import Tx
from raygate.store.db.tables import jobs

MOST_CANDIDATES = 1000
_MOST_TRIGRAMS = 64
_CANDIDATES = text("SELECT rowid FROM job_text WHERE job_text MATCH :trigrams LIMIT :limit")


def matches(tx: Tx, words: str) -> ColumnElement[bool]:
    """Return the condition that a job has these words. On SQLite, an index narrows it down if few jobs can."""
    on_sqlite = tx.connection.dialect.name == "sqlite"
    # SQLite's own `lower` is quick, and knows only ASCII.
    lower = partial(func.unicode_lower, type_=Text) if on_sqlite and not words.isascii() else func.lower
    has_words = or_(*(lower(c).contains(words.lower(), autoescape=True) for c in jobs.c["id", "command", "program"]))
    if on_sqlite and (trigrams := _trigrams(words)):
        candidates = tx.execute(_CANDIDATES, {"trigrams": trigrams, "limit": MOST_CANDIDATES}).scalars().all()
        # With more, reading from the newest job on soon fills a page.
        if len(candidates) < MOST_CANDIDATES:
            return jobs.c.seq.in_(candidates) & has_words
    return has_words


def _trigrams(words: str) -> str:
    """An FTS5 query for the runs of three characters. Empty if the index might fold their case unlike Python."""
    runs = sorted({words[at : at + 3] for at in range(len(words) - 2)}) if words.isascii() else []
    return " ".join('"{}"'.format(run.replace('"', '""')) for run in runs[:_MOST_TRIGRAMS] if run.isprintable())
