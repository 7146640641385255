"""Reads the file of `raygate app deploy`: a Serve config, or a KubeRay RayService manifest."""

from pathlib import Path
from typing import Any

from raygate.cli.jobs.job_files import anchored, manifests_in, read_bounded
from raygate.cli.output import remark
from raygate.domain.errors import Invalid
from raygate.domain.rayjob.job import convert
from raygate.domain.yaml_files import load_mapping


def read_app_file(path: Path) -> tuple[dict[str, Any], dict[str, Any], Path | None]:
    """Return a file's Serve config, its cluster's options, and the folder to send for an app that names none.

    For a RayService that folder is None, since its code is in its image.
    """
    content = read_bounded(path)
    manifests = manifests_in(content, path)
    config, spec = _from_manifests(manifests, path) if manifests else (load_mapping(content, str(path)), {})
    variables = spec.get("runtime_env", {}).get("env_vars", {})
    apps = config.get("applications")
    if not (apps and isinstance(apps, list) and all(isinstance(app, dict) for app in apps)):
        raise Invalid(f"{path} must list its apps under `applications`, each with an import_path")
    for app in apps:
        env = app.get("runtime_env") or {}
        if not (isinstance(env, dict) and isinstance(env.get("env_vars") or {}, dict)):
            raise Invalid(f"{path}: runtime_env and its env_vars must hold keys with values")
        inherited = {"env_vars": variables | (env.get("env_vars") or {})} if variables else {}
        app["runtime_env"] = anchored(env, path.parent) | inherited
        own = env["raygate"] if isinstance(env.get("raygate"), dict) else {}
        if "secrets" in spec and isinstance(listed := app.get("secrets") or own.get("secrets") or [], list):
            app["secrets"] = [*listed, *(name for name in spec["secrets"] if name not in listed)]
        for deployment in app["deployments"] if isinstance(app.get("deployments"), list) else ():
            options = deployment.get("ray_actor_options") if isinstance(deployment, dict) else None
            if isinstance(options, dict) and isinstance(options.get("runtime_env"), dict):
                options["runtime_env"] = anchored(options["runtime_env"], path.parent)
    hosting: dict[str, Any] = {key: spec[key] for key in ("queue", "priority", "cluster", "image") if key in spec}
    return config, hosting, None if manifests else path.parent


def _from_manifests(manifests: list[dict[str, Any]], path: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return a RayService's Serve config, and the spec of a job that has the same cluster."""
    services = [manifest for manifest in manifests if str(manifest["kind"]).lower() == "rayservice"]
    others = [manifest for manifest in manifests if manifest not in services]
    if len(services) != 1:
        kinds = ", ".join(sorted({str(manifest["kind"]) for manifest in others}))
        raise Invalid(f"{path} must hold one RayService, and holds {len(services) or 'only ' + kinds}")
    fields = services[0].get("spec")
    if not (isinstance(fields, dict) and isinstance(fields.get("serveConfigV2"), str)):
        raise Invalid(f"{path}: a RayService has its Serve config in spec.serveConfigV2, as a string")
    config = load_mapping(fields.pop("serveConfigV2"), f"{path}: spec.serveConfigV2")
    # Its cluster is written as a RayJob's is, and the same rules hold for it.
    as_job = services[0] | {"apiVersion": "ray.io/v1", "spec": {"rayClusterSpec": fields.pop("rayClusterConfig", None)}}
    spec, remarks = convert(as_job, str(path), others)
    if fields:
        remarks.append(
            f"ignoring {', '.join(f'spec.{key}' for key in fields)}: the gateway watches and exposes the apps"
        )
    for text in remarks:
        remark(text)
    return config, spec
