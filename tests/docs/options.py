"""Writes the SDK's keywords, the CLI's flags and the manual's table of metadata keys from the fields of JobSpec.

They are written out because a type checker must read the keywords, and the CLI must start without pydantic.
"""

import dataclasses
import re
import subprocess
import sys
from pathlib import Path
from typing import get_args

from raygate.domain.jobs.options import Scope
from raygate.domain.jobs.specs import OPTIONS, JobSpec

ROOT = Path(__file__).parents[2]
_NOTICE = "`make docs` writes this file from the fields of JobSpec."
_TABLE_HEAD = "| Key | Example | Meaning |\n|---|---|---|\n"


def generated():
    """The content of each file, by its path."""
    page = ROOT / "docs/coming-from-ray.md"
    return {
        ROOT / "src/raygate/sdk/keywords.py": _formatted(_keywords()),
        ROOT / "src/raygate/cli/jobs/job_flags.py": _formatted(_flags()),
        page: re.sub(rf"{re.escape(_TABLE_HEAD)}(\|.*\n)*", lambda _: _metadata_table(), page.read_text()),
    }


def _keywords():
    # `run_program` takes the arguments by position.
    of_a_run = [name for name, option in OPTIONS.items() if option.scope in ("run", "default") and name != "arguments"]

    def body(names):
        return "".join(f"    {name}: {OPTIONS[name].keyword_type} | None\n" for name in names)

    return (
        f'"""The types of a job\'s options as keywords. {_NOTICE}"""\n\n'
        "from collections.abc import Mapping, Sequence\n"
        "from typing import Any, Literal, TypedDict\n\n"
        "from raygate.domain.jobs.options import JobHandle\n\n"
        "class RunOptions(TypedDict, total=False):\n"
        '    """What the caller of a program may choose."""\n\n'
        f"{body(of_a_run)}\n"
        "class SpecOptions(RunOptions, total=False):\n"
        '    """Every key of a job file but `command`."""\n\n'
        f"{body(name for name in OPTIONS if name not in of_a_run)}"
    )


def _flags():
    def table(title, names):
        rows = (f"({name!r}, {_source(flag)})," for name in names for flag in OPTIONS[name].flags)
        return f"{title}: list[tuple[str, Flag]] = [{''.join(rows)}]\n"

    by_scope = {scope: [name for name in OPTIONS if OPTIONS[name].scope == scope] for scope in get_args(Scope)}
    return (
        f'"""Each scope\'s flags, with the option that each sets. {_NOTICE}"""\n\n'
        "from raygate.domain.jobs.options import Flag\n\n"
        + "".join(table(scope.upper(), names) for scope, names in by_scope.items())
        + table("HOSTING", [name for name in OPTIONS if OPTIONS[name].hosting])
    )


def _source(flag):
    arguments = (
        repr(value) if field.default is dataclasses.MISSING else f"{field.name}={value!r}"
        for field in dataclasses.fields(flag)
        if (value := getattr(flag, field.name)) != field.default
    )
    return f"Flag({', '.join(arguments)})"


def _metadata_table():
    return _TABLE_HEAD + "".join(
        f"| `raygate.{name}` | `{option.metadata_example}` | {JobSpec.model_fields[name].description} |\n"
        for name, option in OPTIONS.items()
        if option.metadata_example
    )


def _formatted(source):
    command = [sys.executable, "-m", "ruff", "format", "--config", ROOT / "pyproject.toml", "-"]
    return subprocess.check_output(command, input=source, text=True)


if __name__ == "__main__":
    for path, content in generated().items():
        path.write_text(content)
