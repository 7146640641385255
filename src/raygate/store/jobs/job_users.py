"""Lists the users who have jobs."""

from sqlalchemy import func, select

from raygate.store.db.database import Tx
from raygate.store.db.tables import jobs


def of_project(tx: Tx, project: str, limit: int) -> list[str]:
    """List up to `limit` users who have jobs in the project, in order of name.

    It jumps along the index from one name to the next, so its cost does not grow with the number of jobs.
    """
    found = [""]
    following = select(func.min(jobs.c.user)).where(jobs.c.project == project)
    while len(found) <= limit and (name := tx.execute(following.where(jobs.c.user > found[-1])).scalar()):
        found.append(name)
    return found[1:]
