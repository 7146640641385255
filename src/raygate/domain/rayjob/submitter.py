"""Finds the job in a submitter pod's own command line."""

import shlex
from typing import Any

from raygate.domain.rayjob.fields import Fields
from raygate.domain.yaml_files import load_mapping

_SUBMITTERS = (["/submitter"], ["ray", "job", "submit"])


def submitted_by(spec: Fields) -> dict[str, Any]:
    """Return the command and runtime_env that the RayJob's submitter pod would send in place of the RayJob's own."""
    template = spec.child("submitterPodTemplate")
    if not template.rest:
        return {}
    container = next(iter(template.child("spec").children("containers")), template.child("containers"))
    command = container.words("command")
    words = command + container.words("args")
    # KubeRay writes the whole command line itself unless the container has a command.
    found = _parsed(words, f"{spec.unused.source}: {container.at('args')}") if command else {}
    if found is None:
        advice = "remove it, and give what it submits as spec.entrypoint and spec.runtimeEnvYAML"
        template.refuse("", f"there is no submitter pod; {advice}")
    else:
        template.ignore("", "there is no submitter pod, and the job that it would submit runs as it is")
    return found or {}


def _parsed(words: list[str], source: str) -> dict[str, Any] | None:
    """Extract the command and the runtime_env from a submitter's command line, or return None for an unknown form."""
    program = next((known for known in _SUBMITTERS if words[: len(known)] == known), None)
    if program is None or "--" not in words[:-1]:
        return None
    end = words.index("--")
    command = {"command": words[-1] if len(words) == end + 2 else shlex.join(words[end + 1 :])}
    match words[len(program) : end]:
        case []:
            return command
        case ["--runtime-env-json", env]:
            return command | {"runtime_env": load_mapping(env, source)}
    return None
