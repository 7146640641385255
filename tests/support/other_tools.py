"""Other projects' clients of Ray, each in an environment of its own."""

import contextlib
import os
import signal
import subprocess
from pathlib import Path

from tests.support.gateway import clean_environment
from tests.support.ray_versions import CACHE

_ROOT = Path(__file__).parents[2]


def installed(tool):
    """The folder of the tool's programs."""
    subprocess.run([_ROOT / ".ci/install-clients", tool], check=True)
    return CACHE / tool / "bin"


@contextlib.contextmanager
def confined(home):
    """An environment without telemetry or the developer's settings. It fails if a tool tried to leave loopback."""
    refusals = home / "refusals"
    refusals.touch()
    (home / "dagster.yaml").write_text("telemetry: {enabled: false}")
    environment = clean_environment(
        HOME=str(home),
        KUBECONFIG=str(home / "none"),
        PYTHONPATH=str(Path(__file__).with_name("confined")),
        REFUSALS_FILE=str(refusals),
        RAY_USAGE_STATS_ENABLED="0",
        DAGSTER_HOME=str(home),
        AIRFLOW_HOME=str(home),
        AIRFLOW__CORE__LOAD_EXAMPLES="false",
        no_proxy="*",
    )
    yield {name: value for name, value in environment.items() if name != "PYTHONDONTWRITEBYTECODE"}
    assert not refusals.read_text()


@contextlib.contextmanager
def started(command, output, **options):
    """A process that writes to a file. At the end it is killed, with all that it has started."""
    with output.open("w") as file:
        process = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=file,
            stderr=file,
            process_group=0,
            **options,
        )
    try:
        yield process
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        print(output.read_text())
