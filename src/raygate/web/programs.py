"""Programs, and the form that runs one."""

from typing import Annotated

from fastapi import Depends, Query, Response

from raygate.domain.capacity.placement import find_project
from raygate.domain.errors import Conflict, Invalid, LimitReached, TooLarge
from raygate.domain.model import Name, Text
from raygate.domain.programs import ProgramName, ProgramRun
from raygate.domain.views import ProgramInfo
from raygate.services.jobs import jobs
from raygate.services.jobs.submission import Origin
from raygate.services.programs import programs
from raygate.web import argument_form
from raygate.web.edge import page_router
from raygate.web.rendering import indented_json, segment
from raygate.web.visit import TheVisit, Visit

router = page_router()

_PAGE_SIZE = 100
_VERSIONS_SHOWN = 10
_OPTIONS = ("id", "queue", "priority")


async def _wanted(owner: Name, name: Name, version: Annotated[int | None, Query(ge=1, le=10**9)] = None) -> ProgramName:
    return ProgramName(owner, name, version)


Wanted = Annotated[ProgramName, Depends(_wanted)]


@router.get("/programs")
async def list_programs(visit: TheVisit, cursor: Text | None = None) -> Response:
    return visit.page("programs.html", page=await programs.page(visit.gateway, visit.caller, cursor, _PAGE_SIZE))


@router.get("/programs/{owner}/{name}")
async def show_program(visit: TheVisit, wanted: Wanted, like: str | None = None, json: bool = False) -> Response:
    """`like` is a job whose arguments fill the form."""
    program = await programs.get(visit.gateway, visit.caller, wanted)
    schema = program.arguments_schema
    given = await jobs.arguments_of(visit.gateway, visit.caller, like) if like else argument_form.defaults_of(schema)
    form = None if json else argument_form.filled(argument_form.fields_of(schema), given)
    return await _page(visit, program, {argument_form.WHOLE: indented_json(given)} if form is None else form)


@router.post("/programs/{owner}/{name}")
async def run_program(visit: TheVisit, wanted: Wanted) -> Response:
    program, form = await programs.get(visit.gateway, visit.caller, wanted), await visit.form()
    options = {name: text for name in _OPTIONS if (text := form.get(name, "").strip())}
    try:
        arguments = argument_form.read(argument_form.fields_of(program.arguments_schema), form)
        run = ProgramRun.parse({"arguments": arguments, **options})
        job = await programs.run(visit.gateway, visit.caller, wanted, run, Origin())
    except (Invalid, Conflict, TooLarge, LimitReached) as refusal:
        return await _page(visit, program, form, refusal.status, str(refusal))
    return visit.go_to(f"/jobs/{segment(job.id)}")


async def _page(
    visit: Visit, program: ProgramInfo, form: dict[str, str], status: int = 200, problem: str = ""
) -> Response:
    latest = ProgramName(program.project, program.name)
    return visit.page(
        "program.html",
        status,
        program=program,
        versions=(await programs.versions(visit.gateway, visit.caller, latest, None, _VERSIONS_SHOWN)).items,
        fields=argument_form.fields_of(program.arguments_schema),
        queues=find_project(visit.gateway.config, visit.caller.project).queues,
        form=form,
        problem=problem,
    )
