"""Lets a driver's tasks import raygate_job too. It is sent beside that module, as `sitecustomize`.

It uses the standard library alone, and runs on Python 3.9. Ray lets the `py_modules` of `ray.init` replace the job's,
and allows none beside a container. Its own hook for such things is named in a variable, and would make `ray.init` fail
in any process that resets PYTHONPATH. So `ray.init` is wrapped once Ray is imported.
"""

from __future__ import annotations

import functools
import importlib.machinery
import importlib.util
import os
import sys
from typing import Any

_HOME = os.path.dirname(__file__)  # noqa: PTH120 - every Python of a job runs this, and pathlib is slow to import.
_IN_CONTAINER = _HOME.endswith(".zip")


def _with_job_module(env: Any) -> Any:
    """Return the runtime_env for `ray.init`, changed so that the driver's workers can import raygate_job."""
    if _IN_CONTAINER:
        # The archive is only on this node, so the module is pickled along with the driver's functions.
        sys.modules["ray.cloudpickle"].register_pickle_by_value(importlib.import_module("raygate_job"))
        env = dict(env or {})
        variables = dict(env.get("env_vars") or {})
        path = variables.get("PYTHONPATH") or os.environ.get("PYTHONPATH", "")
        paths = dict.fromkeys(filter(None, [*path.split(os.pathsep), _HOME]))
        return env | {"env_vars": variables | {"PYTHONPATH": os.pathsep.join(paths)}}
    if isinstance(env, dict) and isinstance(modules := env.get("py_modules"), list):
        uri = f"gcs://{os.path.basename(_HOME)}.zip"  # noqa: PTH119
        return env if uri in modules else {**env, "py_modules": [*modules, uri]}
    return env


def _wrap_init(ray: Any) -> None:
    init = ray.init

    @functools.wraps(init)
    def init_with_job_module(address: Any = None, *others: Any, **options: Any) -> Any:
        is_this_cluster = address in (None, "auto", os.environ.get("RAY_ADDRESS"))
        if is_this_cluster and (env := _with_job_module(options.get("runtime_env"))):
            options["runtime_env"] = env
        return init(address, *others, **options)

    ray.init = init_with_job_module


class _RayFinder:
    """An import finder that finds Ray as the others would, and wraps `ray.init` once Ray is loaded."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != "ray":
            return None
        others = sys.meta_path[sys.meta_path.index(self) + 1 :]
        found = (finder.find_spec(name, path, target) for finder in others if hasattr(finder, "find_spec"))
        spec = next(filter(None, found), None)
        if spec and type(spec.loader) is importlib.machinery.SourceFileLoader:
            spec.loader = _RayLoader(name, str(spec.origin))
        return spec


class _RayLoader(importlib.machinery.SourceFileLoader):
    def exec_module(self, module: Any) -> None:
        super().exec_module(module)
        if hasattr(module, "init"):
            _wrap_init(module)


def _run_hidden_sitecustomize() -> None:
    """Run the `sitecustomize` module that this one hides, since Python runs only the first on its path."""
    later = sys.path[sys.path.index(_HOME) + 1 :] if _HOME in sys.path else []
    if (spec := importlib.machinery.PathFinder.find_spec("sitecustomize", later)) and spec.loader:
        sys.modules["sitecustomize"] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


if __name__ == "sitecustomize":
    if "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ:  # Ray sets it for a job's command, and not for its workers.
        sys.meta_path.insert(0, _RayFinder())
    _run_hidden_sitecustomize()
