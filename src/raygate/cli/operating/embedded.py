"""The embedded gateway: `raygate server` in the background, with its state in RAYGATE_HOME."""

import fcntl
import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from urllib.parse import urlsplit

from raygate.cli.output import remark
from raygate.domain.data_folder import CONFIG_FILE
from raygate.domain.errors import RaygateError, missing_extra
from raygate.domain.names import EMBEDDED_VARIABLE
from raygate.sdk.login.gateway import ServerRecord, embedded_gateway, home

_DEFAULT_PORT = 8266
_LONGEST_START = 180
_LONGEST_STOP = 30
_LARGEST_LOG = 10 * 2**20


def config_file(data_dir: Path) -> Path | None:
    """Return the path of the data folder's config.yaml, or None if there is none."""
    path = data_dir / CONFIG_FILE
    return path if path.exists() else None


def start() -> ServerRecord:
    """Start the embedded gateway unless another process has, and return once it serves."""
    if not all(map(find_spec, ["fastapi", "sqlalchemy"] + ([] if config_file(home()) else ["ray"]))):
        needed = missing_extra("local", "a gateway on this machine")
        raise RaygateError(f"{needed}\nTo use a gateway elsewhere: raygate login URL")
    with _one_at_a_time():
        previous = ServerRecord.read()
        if previous and previous.is_alive():
            return previous
        record = _launch(_port_arguments(previous))
    remark(f"started the embedded gateway at {record.url}, with its state in {home()}; `raygate down` ends it")
    return record


def show_sign_in_link() -> None:
    """Print a one-time link that signs a browser in to the embedded gateway's web UI."""
    from raygate.sdk.client import Client

    if gateway := embedded_gateway():
        # The gateway's first token may have been revoked, which is no reason to fail.
        with suppress(RaygateError), Client(gateway.address, gateway.token) as client:
            remark(f"its web UI, by a link that signs you in once: {client.sign_in_link()}")


def stop() -> tuple[bool, int]:
    """Stop the embedded gateway and its local clusters. Returns whether it was running, and how many clusters."""
    if not ServerRecord.read():
        return False, 0
    try:
        import psutil

        from raygate.server.teardown import remove_local_clusters
    except ModuleNotFoundError as error:
        raise missing_extra("local", "ending the embedded gateway") from error

    with _one_at_a_time():
        record = ServerRecord.read()
        running = bool(record and record.is_alive())
        if record and running:
            with suppress(psutil.NoSuchProcess):
                process = psutil.Process(record.pid)
                for end in (process.terminate, process.kill):
                    end()
                    give_up = time.monotonic() + _LONGEST_STOP
                    while process.status() != psutil.STATUS_ZOMBIE and time.monotonic() < give_up:
                        time.sleep(0.02)
        return running, remove_local_clusters(config_file=config_file(home()), data_dir=home())


@contextmanager
def _one_at_a_time() -> Iterator[None]:
    """Lock out other processes that start or stop the embedded gateway, while the block runs."""
    home().mkdir(mode=0o700, parents=True, exist_ok=True)
    with (home() / "embedded.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def _port_arguments(previous: ServerRecord | None) -> list[str]:
    """Return the server's port flag: none if a port is configured, else the last port if that is free.

    Keeping the port keeps exported addresses valid.
    """
    if path := config_file(home()):
        from raygate.domain.yaml_files import load_mapping

        settings = load_mapping(path.read_bytes(), str(path)).get("server")
        if isinstance(settings, dict) and settings.get("port"):
            return []
    port = (previous and urlsplit(previous.url).port) or _DEFAULT_PORT
    try:
        socket.create_server(("127.0.0.1", port)).close()
    except OSError:
        port = 0
    return ["--port", str(port)]


def _launch(arguments: list[str]) -> ServerRecord:
    """Start `raygate server` in the background, and return its record once it serves."""
    log_path = home() / "server.log"
    if log_path.exists() and log_path.stat().st_size > _LARGEST_LOG:
        log_path.replace(home() / "server.log.1")
    inherited = {name: value for name, value in os.environ.items() if name not in ("RAYGATE_TOKEN", "RAY_AUTH_TOKEN")}
    with log_path.open("ab") as log:
        start_of_log = log.tell()
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", "raygate", "server", "--data-dir", str(home()), *arguments],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            cwd=home(),
            env=inherited | {EMBEDDED_VARIABLE: "1"},
            start_new_session=True,
        )
    give_up = time.monotonic() + _LONGEST_START
    try:
        while process.poll() is None and time.monotonic() < give_up:
            if (record := ServerRecord.read()) and record.pid == process.pid:
                return record
            time.sleep(0.02)
    except KeyboardInterrupt:
        process.kill()  # It has written no record yet, so `down` could not find it.
        raise
    process.kill()
    process.wait()
    said = log_path.read_bytes()[start_of_log:].decode(errors="replace").strip()
    why = said.rpartition("Error: ")[2].splitlines()[-1] if said else "it gave no reason"
    raise RaygateError(f"the embedded gateway did not start: {why}\nIts log is {log_path}.")
