"""Turning an attempt into what Ray is sent."""

import functools
import hashlib
import inspect
import io
import math
import re
import zipfile
from collections.abc import AsyncIterator
from typing import Any

import raygate_job
from raygate.backends.base import Observation
from raygate.domain.jobs import Attempt, Job
from raygate.domain.runtime_env import ARCHIVE_ENDINGS, PACKAGE_SCHEME, RuntimeEnv, rename_packages
from raygate.rayclient.cancel import gated
from raygate.rayclient.client import RayClient
from raygate.services import tracing
from raygate.services.gateway import Gateway
from raygate.store import packages

_CALLABLE = re.compile(r"[^\W\d][\w.]*:[^\W\d][\w.]*")
# Ray's own defaults, without the option that turns the cache off.
_CACHING_OPTIONS: dict[str, dict[str, list[str]]] = {
    "pip": {"pip_install_options": ["--disable-pip-version-check"]},
    "uv": {"uv_pip_install_options": []},
}


async def send_packages(gateway: Gateway, ray: RayClient, env: RuntimeEnv, keys: dict[str, str]) -> RuntimeEnv:
    """Upload them now, since Ray keeps an unused one for minutes only. Returns `env` with their names on Ray."""
    names = {}
    for name, key in keys.items():
        package = await gateway.db.read(packages.get, key)
        names[name] = _name_on_cluster(package)
        await ray.ensure_package(names[name], package.size, lambda: gateway.blobs.stream(package.blob))  # noqa: B023
    return rename_packages(env, names.__getitem__)


def cluster_env(
    gateway: Gateway, seen: Observation, project: str, env: RuntimeEnv, secrets: dict[str, str]
) -> RuntimeEnv:
    """`env` with what the cluster and the project add to it. Secrets come last, and so win."""
    settings = gateway.config.projects.get(project)
    exact = {name: _unexpandable(value) for name, value in secrets.items()}
    variables = seen.job_env | (settings.env if settings else {}) | env.get("env_vars", {}) | exact
    env = env | {"env_vars": variables}
    for installer, options in _CACHING_OPTIONS.items():
        if seen.caches_downloads and (given := env.get(installer)):
            env[installer] = options | (given if isinstance(given, dict) else {"packages": given})
    return env


async def send_job_module(ray: RayClient, env: RuntimeEnv) -> RuntimeEnv:
    """`env` with raygate_job among its modules. Ray allows none beside a container of the job's own."""
    if env.get("image_uri") or env.get("container"):
        return env
    name, archive = _job_module()

    async def content() -> AsyncIterator[bytes]:
        yield archive

    await ray.ensure_package(name, len(archive), content)
    return env | {"py_modules": [*env.get("py_modules", []), PACKAGE_SCHEME + name]}


def entrypoint(job: Job) -> str:
    command = job.spec.command
    return gated(f"python -m raygate_job {command.strip()}" if _CALLABLE.fullmatch(command.strip()) else command)


def submission(gateway: Gateway, job: Job, attempt: Attempt, env: RuntimeEnv, stop_grace: float) -> dict[str, Any]:
    defaults = {
        "RAY_JOB_STOP_WAIT_TIME_S": str(math.ceil(stop_grace)),
        # Otherwise our py_modules would make Ray refuse a driver that passes its own to ray.init.
        "RAY_OVERRIDE_JOB_RUNTIME_ENV": "1",
    }
    ours = {
        "RAYGATE_JOB_ID": job.id,
        "RAYGATE_ATTEMPT": str(attempt.number),
        "RAYGATE_JOB_URL": gateway.config.server.public_url or gateway.settings.url,
        "RAYGATE_JOB_CERTIFICATE": gateway.settings.certificate,
        "TRACEPARENT": tracing.traceparent_for(job, attempt),
    }
    variables = defaults | env["env_vars"] | {name: _unexpandable(value) for name, value in ours.items() if value}
    spec = job.spec
    driver = spec.driver
    reserved = {
        "entrypoint_num_cpus": driver.cpus,
        "entrypoint_num_gpus": driver.gpus,
        "entrypoint_memory": driver.memory,
        "entrypoint_resources": driver.resources,
        "entrypoint_label_selector": driver.label_selector,
    }
    return {
        "submission_id": attempt.submission_id,
        "entrypoint": entrypoint(job),
        "runtime_env": env | {"env_vars": variables},
        "metadata": {"job_name": job.id} | spec.metadata,
    } | {field: value for field, value in reserved.items() if value}


@functools.cache
def _job_module() -> tuple[str, bytes]:
    """Its name on a cluster, and its archive."""
    source, archive = inspect.getsource(raygate_job), io.BytesIO()
    with zipfile.ZipFile(archive, "w") as package:
        package.writestr(zipfile.ZipInfo("raygate_job.py"), source)
    return f"_ray_pkg_{hashlib.sha256(source.encode()).hexdigest()[:40]}.zip", archive.getvalue()


def _name_on_cluster(package: packages.Package) -> str:
    """Named by content, because Ray takes a name that it has seen for the same package."""
    if not package.name.endswith(".whl"):
        return f"_ray_pkg_{package.digest[:40]}{next(filter(package.name.endswith, ARCHIVE_ENDINGS))}"
    # A wheel's name is fixed but for its build tag.
    parts = package.name.split("-")
    return "-".join([*parts[:2], f"0{package.digest[:20]}", *parts[-3:]])


def _unexpandable(value: str) -> str:
    """Ray expands $NAME in a value, then drops each ${NAME} that is unset. One of those after a $ protects it."""
    return re.sub(r"\$(?=[\w{])", "$${RAYGATE_UNSET}", value)
