"""Checks that a job's runtime_env and metadata are small enough for Ray to start it.

Ray passes a worker its whole runtime_env in one argument, and a driver that and its metadata in one variable, both as
JSON. Linux refuses either past 128Ki, and Ray then waits without an error.
"""

import json
from collections.abc import Mapping

from raygate.domain.environments.runtime_env import RuntimeEnv
from raygate.domain.errors import Invalid

AT_DISPATCH = 2**17 - 4000  # Ray adds paths and variables of its own.
AT_SUBMIT = AT_DISPATCH - 11_000  # So does the gateway.


def check_launch_size(env: RuntimeEnv, metadata: Mapping[str, str], limit: int) -> None:
    """Raise Invalid if a runtime_env and metadata together take more than `limit` bytes as JSON."""
    size = len(json.dumps([env, metadata]))
    if size > limit:
        raise Invalid(
            f"as JSON, the job's variables, secrets, requirements and metadata take {size} bytes, and Ray can start it "
            f"with {limit}; put large values in a file, and name a long list as `-r requirements.txt`"
        )
