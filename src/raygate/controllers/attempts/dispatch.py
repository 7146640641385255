"""Builds what Ray's Jobs API is sent for an attempt: its packages, its runtime_env and its submit."""

import functools
import hashlib
import io
import math
import re
import shlex
import zipfile
from collections.abc import AsyncIterator
from typing import Any

from raygate.backends.base import ClusterStatus
from raygate.controllers.attempts.job_module import with_job_module
from raygate.controllers.attempts.preparation import Prepared
from raygate.domain.capacity.clusters import COMMAND_RESOURCE, ClusterSpec
from raygate.domain.environments import indexes
from raygate.domain.environments.packages import GIT_COMMIT
from raygate.domain.environments.requirements import names_in
from raygate.domain.environments.runtime_env import ARCHIVE_ENDINGS, PACKAGE_SCHEME, RuntimeEnv, rename_packages
from raygate.domain.errors import Invalid
from raygate.domain.jobs.launch_size import AT_DISPATCH, check_launch_size
from raygate.domain.jobs.pods import relocated, relocated_env
from raygate.domain.jobs.records import Attempt, Job, Purpose
from raygate.rayclient.attempt_packages import expire_package, put_package
from raygate.rayclient.cancel import guarded
from raygate.rayclient.client import RayClient
from raygate.rayclient.driver_log import with_log_writer
from raygate.rayclient.package_list import with_package_list
from raygate.rayclient.versions import Feature, RayVersion
from raygate.services.gateway import Gateway
from raygate.services.jobs import tracing
from raygate.store.content import packages

_CALLABLE = re.compile(r"[^\W\d][\w.]*:[^\W\d][\w.]*")
_STORAGE_VARIABLES = ("RAYGATE_STORAGE", "RAYGATE_GROUP_STORAGE")
# Ray's own defaults, without the option that turns the cache off.
_CACHING_OPTIONS: dict[str, tuple[Feature, dict[str, list[str]]]] = {
    "pip": (Feature.PIP_OPTIONS, {"pip_install_options": ["--disable-pip-version-check"]}),
    "uv": (Feature.UV_OPTIONS, {"uv_pip_install_options": []}),
}


async def send_packages(
    gateway: Gateway, ray: RayClient, env: RuntimeEnv, keys: dict[str, str], attempt: Attempt | None = None
) -> RuntimeEnv:
    """Upload a job's packages, and return `env` with their names on Ray.

    Call it just before the submit, since Ray keeps an unused package for minutes only. Ray unpacks each name once, so
    an attempt gets folders of its own from names of its own.
    """
    names = {}
    for name, key in keys.items():
        package = await gateway.db.read(packages.get, key)
        names[name] = _name_on_cluster(package, attempt)
        send = functools.partial(put_package, ray) if attempt else ray.ensure_package
        await send(names[name], package.size, functools.partial(gateway.blobs.stream, package.blob))
    return rename_packages(env, names.__getitem__)


async def send_empty_folder(ray: RayClient, env: RuntimeEnv, attempt: Attempt) -> RuntimeEnv:
    """Return `env` with an empty working directory, which is uploaded, unless it has one or runs in a container."""
    if env.get("working_dir") or env.get("image_uri") or env.get("container"):
        return env
    name, archive = f"_ray_pkg_{attempt.submission_id}.zip", _zip_of({})
    await put_package(ray, name, len(archive), lambda: _as_stream(archive))
    return env | {"working_dir": PACKAGE_SCHEME + name}


async def drop_packages(gateway: Gateway, ray: RayClient, job: Job, attempt: Attempt) -> None:
    """Let Ray delete the packages of an attempt that it never accepted, since no job's end will free them."""
    for key in job.packages.values():
        await expire_package(ray, _name_on_cluster(await gateway.db.read(packages.get, key), attempt))


def cluster_env(
    gateway: Gateway, seen: ClusterStatus, version: RayVersion, project: str, env: RuntimeEnv, secrets: dict[str, str]
) -> RuntimeEnv:
    """Return `env` with what the cluster and the project add to it. Secrets come last, and so win."""
    env = relocated_env(env, seen.moved_mounts)
    settings = gateway.config.projects.get(project)
    exact = {name: _unexpandable(value) for name, value in indexes.encoded(secrets).items()}
    variables = seen.job_env | (settings.env if settings else {}) | env.get("env_vars", {}) | exact
    variables = indexes.for_pip_and_uv(variables, indexes.uv_arguments(env.get("uv")))
    if "PATH" in variables and not re.search(r"\$(PATH\b|\{PATH\})", variables["PATH"]):
        # Ray looks for bash on it to start a worker, and waits in silence if that fails.
        variables["PATH"] = f"{variables['PATH']}:${{PATH}}".lstrip(":")
    env = {key: value for key, value in env.items() if key != GIT_COMMIT} | {"env_vars": variables}
    for installer, (feature, options) in _CACHING_OPTIONS.items():
        if seen.caches_downloads and version.has(feature) and (given := env.get(installer)):
            env[installer] = options | (given if isinstance(given, dict) else {"packages": given})
    return env


def gateway_variables(gateway: Gateway) -> dict[str, str]:
    """Return the environment variables by which `raygate_job` finds the gateway."""
    url, certificate = gateway.config.server.public_url or gateway.settings.url, gateway.settings.certificate
    return {"RAYGATE_JOB_URL": url} | ({"RAYGATE_JOB_CERTIFICATE": certificate} if certificate else {})


def with_requirements(gateway: Gateway, env: RuntimeEnv, prepared: Prepared, attempt: Attempt) -> RuntimeEnv:
    """Return `env` with the environment that Raygate has built, or with the requirements that Ray is to install."""
    if prepared.cache:
        return prepared.cache.activated(env, attempt.submission_id)
    return prepared.source.for_ray(gateway, env, prepared.recipe, attempt.submission_id)


def submission(
    gateway: Gateway,
    job: Job,
    attempt: Attempt,
    env: RuntimeEnv,
    prepared: Prepared,
    stop_grace: float,
    moved: dict[str, str],
    storage: dict[str, str],
) -> dict[str, Any]:
    """Return the body of an attempt's submit. Raise Invalid if Ray could not start it."""
    defaults = {
        "RAY_JOB_STOP_WAIT_TIME_S": str(math.ceil(stop_grace)),
        # Otherwise our py_modules would make Ray refuse a driver that passes its own to ray.init.
        "RAY_OVERRIDE_JOB_RUNTIME_ENV": "1",
    }
    ours = {
        "RAY_JOB_STOP_SIGNAL": job.spec.stop_signal,
        **storage,
        "RAYGATE_JOB_ID": job.id,
        **job.array_variables,
        "RAYGATE_ATTEMPT": str(attempt.number),
        **gateway_variables(gateway),
        "TRACEPARENT": tracing.traceparent_for(job, attempt),
    }
    variables = defaults | env["env_vars"] | {name: _unexpandable(value) for name, value in ours.items() if value}
    spec = job.spec
    _check_has_storage(spec.command, variables)
    driver = spec.driver
    reserved = {
        "entrypoint_num_cpus": driver.cpus,
        "entrypoint_num_gpus": driver.gpus,
        "entrypoint_memory": driver.memory,
        "entrypoint_resources": driver.resources,
        "entrypoint_label_selector": driver.label_selector,
    }
    body: dict[str, Any] = {
        "submission_id": attempt.submission_id,
        "entrypoint": _entrypoint(job, variables, prepared.notice, moved),
        "runtime_env": env | {"env_vars": variables},
        "metadata": {"job_name": job.id} | spec.metadata,
    } | {field: value for field, value in reserved.items() if value}
    if prepared.recipe or env.get("conda"):
        body = with_package_list(body, names_in(prepared.recipe.lines) if prepared.recipe else [])
    body = with_log_writer(body)
    check_launch_size(body["runtime_env"], body["metadata"], AT_DISPATCH)
    return body


def beside_its_gpus(body: dict[str, Any], job: Job, cluster: ClusterSpec) -> dict[str, Any]:
    """Return the body of a submit, changed to run the command on the node with the job's GPUs.

    The command reserves none of them, so its tasks still can.
    """
    if not cluster.command_gpus or job.purpose is Purpose.HOSTING:
        return body
    body = body | {"entrypoint_resources": body.get("entrypoint_resources", {}) | {COMMAND_RESOURCE: 1}}
    if "CUDA_VISIBLE_DEVICES" in body["runtime_env"]["env_vars"]:
        return body
    # In the shell, since an older Ray empties the variable for a command that holds no GPU.
    devices = ",".join(map(str, range(cluster.command_gpus)))
    return body | {"entrypoint": f"export CUDA_VISIBLE_DEVICES={devices}; {body['entrypoint']}"}


def _check_has_storage(command: str, variables: dict[str, str]) -> None:
    """Refuse a command that counts on a missing storage. With an empty path, it would write or delete elsewhere."""
    for name in _STORAGE_VARIABLES:
        if name not in variables and re.search(rf"\$({name}\b|\{{{name}\}})", command):
            why = "is in no array or pipeline, or has" if "GROUP" in name else "has"
            raise Invalid(
                f"its command uses ${name}, which is not set: the job {why} no storage that this cluster can "
                f"reach. An operator sets one as the project's `storage`. To run without, write ${{{name}:-FOLDER}}"
            )


def _entrypoint(job: Job, variables: dict[str, str], notice: str, moved: dict[str, str]) -> str:
    """Return the shell line that Ray runs: the job's command, after the cancel gate and Raygate's set-up."""
    command = relocated(job.spec.command, moved)
    if _CALLABLE.fullmatch(command.strip()):
        command = f"python -m raygate_job {command.strip()}"
    if folders := [f'"${name}"' for name in _STORAGE_VARIABLES if variables.get(name, "").startswith("/")]:
        command = f"mkdir -p -m 700 {' '.join(folders)}; {command}"
    # Not among its variables, since Ray sets it for each task from the task's own CPUs. For a driver, Ray sets 1.
    if "OMP_NUM_THREADS" not in variables and (cpus := math.floor(job.spec.request()["cpu"])) > 1:
        command = f"export OMP_NUM_THREADS={cpus}; {command}"
    if notice:
        command = f"printf '[raygate] %s\\n' {shlex.quote(' '.join(notice.split()))}; {command}"
    return guarded(with_job_module(command, variables))


def _zip_of(files: dict[str, str]) -> bytes:
    with zipfile.ZipFile(archive := io.BytesIO(), "w") as package:
        for name, content in files.items():
            package.writestr(zipfile.ZipInfo(name), content)
    return archive.getvalue()


async def _as_stream(content: bytes) -> AsyncIterator[bytes]:
    yield content


def _name_on_cluster(package: packages.Package, attempt: Attempt | None) -> str:
    """Return a package's name on Ray, made from its content and the attempt.

    Ray takes a name that it has seen for the same package.
    """
    digest = (
        hashlib.sha256((package.digest + attempt.submission_id).encode()).hexdigest() if attempt else package.digest
    )
    if not package.name.endswith(".whl"):
        return f"_ray_pkg_{digest[:40]}{next(filter(package.name.endswith, ARCHIVE_ENDINGS))}"
    # A wheel's name is fixed but for its build tag.
    parts = package.name.split("-")
    return "-".join([*parts[:2], f"0{digest[:20]}", *parts[-3:]])


def _unexpandable(value: str) -> str:
    """Escape a value so that Ray leaves each $ in it alone.

    Ray expands $NAME, then drops each ${NAME} that is unset. One of those after a $ protects it.
    """
    return re.sub(r"\$(?=[\w{])", "$${RAYGATE_UNSET}", value)
