"""Checks schemas and arguments in the sandbox, so that a costly one cannot stall the gateway."""

from collections.abc import Sequence
from typing import Any

from raygate.features.programs.arguments import check_arguments, check_schema
from raygate.services.gateway import Gateway
from raygate.services.isolation import sandbox

SECONDS = 5.0
_SECONDS_PER_ROW = 0.0005


async def schema(gateway: Gateway, project: str, content: dict[str, Any]) -> None:
    work = sandbox.Work("schemas", "checking the schema", SECONDS, "simplify it")
    await gateway.sandbox.run(work, project, check_schema, content)


async def arguments(
    gateway: Gateway, project: str, against: dict[str, Any], given: dict[str, Any], rows: Sequence[dict[str, Any]]
) -> None:
    seconds = SECONDS + round(_SECONDS_PER_ROW * len(rows))
    work = sandbox.Work("schemas", "checking the arguments", seconds, "pass large inputs as files")
    await gateway.sandbox.run(work, project, check_arguments, against, given, rows)
