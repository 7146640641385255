import subprocess
import sys

import pytest


@pytest.mark.parametrize("module", ["benchmarks", "benchmarks.soak", "benchmarks.on_kubernetes"])
def test_each_benchmark_starts(module, pytestconfig, monkeypatch):
    for name in ("RAYGATE_TEST_KUBECONFIG", "RAYGATE_TEST_RAY_IMAGE"):
        monkeypatch.setenv(name, "unused")
    shown = subprocess.check_output([sys.executable, "-m", module, "--help"], cwd=pytestconfig.rootpath, text=True)
    assert shown.lower().startswith("usage:")
