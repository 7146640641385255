import subprocess
import sys

import pytest


@pytest.mark.parametrize("module", ["benchmarks", "benchmarks.soak", "benchmarks.on_kubernetes"])
def test_each_benchmark_starts(module, pytestconfig):
    shown = subprocess.check_output([sys.executable, "-m", module, "--help"], cwd=pytestconfig.rootpath, text=True)
    assert shown.lower().startswith("usage:")
