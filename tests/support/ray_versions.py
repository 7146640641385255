"""Older versions of Ray, each in a virtual environment on Python 3.9. `.ci/install-rays` installs them.

Their clusters may contact cloud metadata addresses, so start one only in a network namespace with no route out.
"""

import os
from pathlib import Path

import pytest

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "raygate-tests"


def python_of(version: str) -> Path:
    """The interpreter that has this Ray, such as "2.35". If it is missing, the test is skipped, or in CI fails."""
    venv = CACHE / f"ray-{version}"
    if not (venv / ".ready").exists():
        give_up = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        give_up(f"Ray {version} is not installed; run .ci/install-rays {version}")
    return venv / "bin" / "python"
