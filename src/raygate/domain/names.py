"""Checks names, ids and stored text, and makes random names."""

import re
import secrets

_NAME = re.compile(r"[a-z0-9]([a-z0-9-]{0,38}[a-z0-9])?")
_ENV_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]{0,127}")
_UNSTORABLE = re.compile("[\0\ud800-\udfff]")
LONGEST_JOB_ID = 200
_READABLE = "abcdefghjkmnpqrstuvwxyz23456789"
_GENERATED_JOB_ID = re.compile(f"job-[{_READABLE}]{{10}}|raysubmit_[0-9a-f]{{16}}")


def check_text(text: str) -> str:
    """Return text that can be stored, or raise ValueError if it has a NUL or half of a surrogate pair."""
    if _UNSTORABLE.search(text):
        raise ValueError("text may not hold a NUL or half of a surrogate pair")
    return text


def check_name(name: str) -> str:
    """Return a valid name for a project, a queue or the like, or raise ValueError.

    These names also name Kubernetes objects, so they follow its rule.
    """
    if not _NAME.fullmatch(name):
        raise ValueError(f"{name[:60]!r} is not a valid name; use up to 40 lower-case letters, digits and dashes")
    return name


def check_env_name(name: str) -> str:
    if not _ENV_NAME.fullmatch(name):
        raise ValueError("the name of an environment variable takes letters, digits and _, and no digit first")
    return name


def check_job_id(job_id: str) -> str:
    """Return a job's id, or raise ValueError if a client could not put it in a URL as it is."""
    # Ray's clients put the id in a URL without quoting it.
    unreachable = re.search(r"[/\\?#%]", job_id) or job_id in (".", "..") or job_id != job_id.strip()
    if unreachable or not job_id.isprintable() or not 0 < len(job_id) <= LONGEST_JOB_ID:
        raise ValueError(
            f"a client could not address the id {job_id[:60]!r}; use 1 to {LONGEST_JOB_ID} printable characters "
            "without / \\ ? # % or outer spaces"
        )
    return job_id


def looks_generated(job_id: str) -> bool:
    """Return whether the id has the form of those that the gateway gives to jobs that were submitted without one."""
    return bool(_GENERATED_JOB_ID.fullmatch(job_id))


def random_name(length: int) -> str:
    """Return a random string of lower-case letters and digits that are hard to misread."""
    base = len(_READABLE)
    number = secrets.randbelow(base**length)
    return "".join(_READABLE[number // base**place % base] for place in range(length))


EMBEDDED_VARIABLE = "RAYGATE_EMBEDDED"
"""The environment variable that marks the server that the command line starts in the background."""
