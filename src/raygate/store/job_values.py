"""Jobs' arguments and results, apart from their rows because they can be large and lists do not show them."""

from typing import Any

from sqlalchemy import select

from raygate.store.database import Tx
from raygate.store.tables import job_values


def set_arguments(tx: Tx, seq: int, arguments: dict[str, Any]) -> None:
    tx.upsert(job_values, job=seq, arguments=arguments)


def arguments(tx: Tx, seq: int) -> dict[str, Any]:
    return tx.execute(select(job_values.c.arguments).where(job_values.c.job == seq)).scalar() or {}


def set_result(tx: Tx, seq: int, attempt: int, as_json: str) -> None:
    tx.upsert(job_values, job=seq, result=as_json, result_attempt=attempt)


def result(tx: Tx, seq: int, attempt: int) -> str | None:
    query = select(job_values.c.result).where(job_values.c.job == seq, job_values.c.result_attempt == attempt)
    return tx.execute(query).scalar()
