"""Finds jobs by a part of their id, command or program, ignoring case."""

from functools import partial

from sqlalchemy import ColumnElement, Text, func, or_, text

from raygate.store.db.database import Tx
from raygate.store.db.tables import jobs

MOST_CANDIDATES = 1000
_MOST_TRIGRAMS = 64
_CANDIDATES = text("SELECT rowid FROM job_text WHERE job_text MATCH :trigrams LIMIT :limit")


def matches(tx: Tx, words: str) -> ColumnElement[bool]:
    """Return the SQL condition that a job's id, command or program contains `words`, ignoring case.

    On SQLite, the trigram index narrows the search if few jobs can match.
    """
    on_sqlite = tx.connection.dialect.name == "sqlite"
    # SQLite's own `lower` is quick, and knows only ASCII.
    lower = partial(func.unicode_lower, type_=Text) if on_sqlite and not words.isascii() else func.lower
    has_words = or_(*(lower(c).contains(words.lower(), autoescape=True) for c in jobs.c["id", "command", "program"]))
    if on_sqlite and (trigrams := _trigrams(words)):
        candidates = tx.execute(_CANDIDATES, {"trigrams": trigrams, "limit": MOST_CANDIDATES}).scalars().all()
        # With more candidates than this, a scan from the newest job soon fills a page.
        if len(candidates) < MOST_CANDIDATES:
            return jobs.c.seq.in_(candidates) & has_words
    return has_words


def _trigrams(words: str) -> str:
    """Build an FTS5 query for each run of three characters in `words`.

    Return "" if the text is not ASCII, since the index might fold its case differently from Python.
    """
    runs = sorted({words[at : at + 3] for at in range(len(words) - 2)}) if words.isascii() else []
    return " ".join('"{}"'.format(run.replace('"', '""')) for run in runs[:_MOST_TRIGRAMS] if run.isprintable())
