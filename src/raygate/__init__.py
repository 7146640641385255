"""A job gateway for Ray. Its SDK is loaded on first use, so that importing this package costs nothing."""

TYPE_CHECKING = False  # Type checkers know the name; importing `typing` for it would be most of our import time.
if TYPE_CHECKING:
    from raygate.sdk.client import AsyncClient, Client
    from raygate.sdk.errors import RaygateError
    from raygate.sdk.job import AsyncJob, Job

__all__ = ["AsyncClient", "AsyncJob", "Client", "Job", "RaygateError"]

_MODULES = {
    "AsyncClient": "client",
    "AsyncJob": "job",
    "Client": "client",
    "Job": "job",
    "RaygateError": "errors",
    "get_job_submission_client_cluster_info": "ray_address",  # Ray looks for this name, given a raygate:// address.
}


def __dir__() -> list[str]:
    return sorted({*globals(), *_MODULES})


if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        from importlib import import_module

        if name not in _MODULES:
            raise AttributeError(f"module 'raygate' has no attribute {name!r}")
        return getattr(import_module(f"raygate.sdk.{_MODULES[name]}"), name)
