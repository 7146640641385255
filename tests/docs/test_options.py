"""A job option is declared once, as a field of JobSpec."""

import json
import os
import shutil
import subprocess
import sys

from raygate.domain.jobs.specs import OPTIONS, JobSpec
from raygate.domain.programs import ProgramRun
from tests.docs.options import ROOT, generated

LAST_FIELD_ENDS = '\n    @field_validator("command")'
NEW_FIELD = '''\
    zone: Annotated[
        ShortText | None,
        JobOption(
            "str",
            Flag("--zone", "NAME", "Where to run."),
            metadata_example="east",
            placement=True,
            guests_see=True,
            hosting=True,
        ),
    ] = None
    """The zone to run in."""
'''
USE_IT = """
import json, pathlib, types
from raygate.api.ray_wire import parse_submit
from raygate.cli.apps import apps
from raygate.cli.jobs import job_options
from raygate.cli.programs import programs
from raygate.cli.jobs import run
from raygate.domain.apps.specs import Hosting
from raygate.domain.jobs.specs import SHOWN_TO_GUESTS, JobSpec
from raygate.sdk.options import JobOptions, job_spec
from raygate.services.capacity.snapshots import lane_key

def flags(command, *words):
    return command.make_context("raygate", list(words)).params

def zone_of(*words):
    given = flags(run.run, *words)
    others = ("detach", "stop_on_exit", "dry_run", "as_json", "address", "project")
    described = job_options.describe_job(None, **{key: given[key] for key in given if key not in others})
    return JobSpec.parse(job_spec(*described)).zone

def lane(zone):
    placement = types.SimpleNamespace(queue="main", priority=0)
    return lane_key("lab", "lab", "ada", placement, JobSpec(command="true", zone=zone))

pathlib.Path("job.yaml").write_text("{command: ls, zone: file}")
submit = {"entrypoint": "true", "metadata": {"raygate.zone": "metadata"}}
print(json.dumps({
    "flag": zone_of("--zone", "flag", "true"),
    "file": zone_of("-f", "job.yaml", "--no-working-dir"),
    "push": flags(programs.push, "--zone", "push", "name", "true")["zone"],
    "deploy": Hosting.parse({"zone": flags(apps.deploy, "--zone", "deploy", "a:b")["zone"]}).zone,
    "metadata": parse_submit(json.dumps(submit).encode(), None).zone,
    "keyword": str(JobOptions.__annotations__["zone"]),
    "lanes": len({lane("east"), lane("west")}),
    "guests": "zone" in SHOWN_TO_GUESTS,
}))
"""


def test_one_new_field_reaches_every_way_of_describing_a_job(tmp_path):
    shutil.copytree(ROOT / "src", tmp_path / "src")
    for name in ("pyproject.toml", "docs/coming-from-ray.md", "tests/docs/options.py"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, tmp_path / name)
    specs = tmp_path / "src/raygate/domain/jobs/specs.py"
    specs.write_text(specs.read_text().replace(LAST_FIELD_ENDS, NEW_FIELD + LAST_FIELD_ENDS))

    def python(*arguments):
        env = os.environ | {"PYTHONPATH": str(tmp_path / "src")}
        return subprocess.check_output([sys.executable, *arguments], cwd=tmp_path, env=env, text=True)

    python("tests/docs/options.py")
    ways = {way: way for way in ("flag", "file", "push", "deploy", "metadata")}
    assert json.loads(python("-c", USE_IT)) == ways | {"keyword": "str | None", "lanes": 2, "guests": True}
    assert "| `raygate.zone` | `east` | The zone to run in. |" in (tmp_path / "docs/coming-from-ray.md").read_text()


def test_what_is_written_from_the_options_is_current():
    assert not [path.name for path, content in generated().items() if path.read_text() != content], "run `make docs`"


def test_every_field_but_the_command_is_declared_as_an_option():
    assert JobSpec.model_fields.keys() - OPTIONS.keys() == {"command"}


def test_a_programs_caller_may_set_just_the_options_of_those_scopes():
    assert set(ProgramRun.model_fields) == {name for name in OPTIONS if OPTIONS[name].scope in ("run", "default")}
