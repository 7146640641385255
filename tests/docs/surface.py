"""Every name that a user's program may depend on."""

import dataclasses
import inspect
import typing
from pathlib import Path
from types import SimpleNamespace

import click
from pydantic.json_schema import models_json_schema

import raygate
import raygate_job
from raygate.api.app import create_app
from raygate.api.ray_wire import METADATA_OPTIONS
from raygate.cli import raygate as command_line
from raygate.domain import app_views, states, views
from raygate.domain.apps.specs import Deploy
from raygate.domain.config import Config
from raygate.domain.jobs.specs import JobSpec
from raygate.sdk import errors
from raygate.sdk.keywords import RunOptions
from raygate.sdk.options import JobOptions

LIST = Path(__file__).with_name("surface.txt")
VIEWS = [view for module in (views, app_views) for view in vars(module).values() if dataclasses.is_dataclass(view)]


def listed():
    return set(LIST.read_text().splitlines()) if LIST.exists() else set()


def current():
    return {*_command_line(), *_python(), *_keys(), *_routes()}


def commands(command=command_line, path="raygate"):
    yield path, command
    if isinstance(command, click.Group):
        for name in command.list_commands(None):
            yield from commands(command.get_command(None, name), f"{path} {name}")


def functions(owner):
    names = getattr(owner, "__all__", None) or [name for name in dir(owner) if not name.startswith("_")]
    for name in ["__init__"] * (owner is raygate.Client) + names:
        if inspect.isfunction(function := getattr(owner, name)):
            yield name, function


def _command_line():
    for path, command in commands():
        yield f"command {path}"
        yield from (f"command {path} {flag}" for param in command.params for flag in param.opts if flag[0] == "-")


def _python():
    yield from (f"python raygate.{name}" for name in raygate.__all__)
    yield from (f"python raygate.sdk.errors.{name}" for name in errors.__all__)
    yield from (f"python raygate_job.{name}" for name in raygate_job.__all__)
    yield from (f"python job option {name}" for name in JobOptions.__annotations__)
    for owner in (raygate.Client, raygate.Job, raygate_job):
        for name, function in functions(owner):
            yield f"python {owner.__name__}.{name}"
            yield from (f"python {owner.__name__}.{name} {parameter}" for parameter in _parameters(function))
    for view in VIEWS:
        yield from (f"field {view.__name__}.{field.name}" for field in dataclasses.fields(view))
    for words in (
        states.JobState,
        states.Cause,
        states.ClusterState,
        states.QueueMode,
        states.Role,
        app_views.AppState,
    ):
        yield from (f"word {words.__name__} {word}" for word in words)


def _parameters(function):
    parameters = [found for found in inspect.signature(function).parameters.values() if found.name != "self"]
    for position, parameter in enumerate(parameters, start=1):
        # Job.rerun takes `new_id` by position, and the same as the keyword `id`.
        name = "id" if parameter.name == "new_id" else parameter.name
        is_placed = parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD)
        yield f"{name} at {position}" if is_placed else name
        if typing.get_origin(parameter.annotation) is typing.Unpack:
            [keywords] = typing.get_args(parameter.annotation)
            yield from () if keywords in (JobOptions, RunOptions) else keywords.__annotations__


def _keys():
    _, schemas = models_json_schema([(model, "validation") for model in (Config, JobSpec, Deploy)])
    for name, model in schemas["$defs"].items():
        yield from (f"key {name}.{key}" for key in model.get("properties", ()))
    yield from (f"metadata raygate.{option}" for option in METADATA_OPTIONS)


def _routes():
    for path, methods in create_app(SimpleNamespace(config=Config())).openapi()["paths"].items():
        for method, operation in methods.items():
            yield f"route {method.upper()} {path}"
            given = (found for found in operation.get("parameters", ()) if found["in"] != "path")
            yield from (f"route {method.upper()} {path} {found['name']}" for found in given)
