"""CodeFlare's job client. It pins an older Ray, so this also tests a second version of Ray's client."""

import importlib.metadata
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.gateway import BIN, clean_environment
from tests.support.waiting import PATIENCE

HERE = Path(__file__).parent
CACHE = HERE.parents[1] / ".cache"


@pytest.fixture(scope="module")
def python():
    """Its own environment. `uv pip compile --universal --no-annotate --no-header` made the lock from codeflare-sdk."""
    folder, variables = CACHE / "codeflare", {"UV_CACHE_DIR": str(CACHE / "uv")} | dict(os.environ)
    for arguments in (
        ["venv", "--allow-existing", "--python", sys.executable, folder],
        ["pip", "sync", "--python", folder, HERE / "codeflare.lock"],
    ):
        subprocess.run([BIN / "uv", "--quiet", *arguments], env=variables, check=True)
    return folder / "bin" / "python"


def test_every_method_of_its_job_client(python, start_attached, tmp_path):
    gateway = start_attached({"queues": {"default": {"quota": {"default": {"cpu": 2}}}}})
    (code := tmp_path / "code").mkdir()
    (code / "greet.py").write_text("import os; print('hello,', os.environ['WHO'])")
    done = subprocess.run(
        [python, HERE / "codeflare_user.py", gateway.url, gateway.token_for("researcher"), code],
        # CodeFlare looks for a Kubernetes configuration, and must not find the developer's.
        env=clean_environment(HOME=str(tmp_path), KUBECONFIG=str(tmp_path / "none")),
        capture_output=True,
        text=True,
        timeout=PATIENCE,
    )
    assert done.returncode == 0, done.stderr
    seen = json.loads(done.stdout.splitlines()[-1])

    assert seen.pop("ray") != importlib.metadata.version("ray")
    assert "hello, CodeFlare\n" in seen.pop("tail_job_logs") and "hello, CodeFlare\n" in seen.pop("get_job_logs")
    info = seen.pop("get_job_info")
    assert (info["entrypoint"], info["driver_exit_code"], info["metadata"]["team"]) == (
        "python greet.py",
        0,
        "research",
    )
    assert seen == {
        "submit_job": ["short", "long"],
        "get_address": gateway.url,
        "get_job_status": ["SUCCEEDED", "RUNNING"],
        "stop_job": [True, False, "STOPPED"],
        "list_jobs": {"short": "SUCCEEDED", "long": "STOPPED"},
        "delete_job": True,
    }
    [kept] = gateway.client().jobs()
    assert (kept.id, kept.user, kept.priority, kept.spec["driver"]["cpus"]) == ("short", "researcher", 5, 0.5)
