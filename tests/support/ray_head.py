"""A stock Ray head, started with the settings that keep it on loopback."""

import os
import secrets
import shutil
import signal
from pathlib import Path

import httpx2

from raygate.backends.local.launch import Launch, os_user, start_head
from raygate.backends.local.processes import kill_marked
from raygate.domain.names import random_name
from tests.support.waiting import until


class RayHead:
    def __init__(self, folder, cpus=2):
        self.name = f"test-{random_name(8)}"
        self.token = secrets.token_hex(16)
        self.token_file = folder / "token"
        self.token_file.write_text(self.token)
        self._launch = Launch(
            name=self.name,
            token=self.token,
            resources={"cpu": cpus, "memory": 2**31},
            gpus=[],
            folder=Path("/tmp", f"raygate-{random_name(10)}"),
            cache=folder / "cache",
            user=os_user(None),
            env={},
        )
        self._launch.folder.mkdir(mode=0o700)
        self._process, port, self.serve_port = start_head(self._launch, folder / "ray.log")
        self.url = f"http://127.0.0.1:{port}"
        self.http = httpx2.Client(
            base_url=self.url, headers={"Authorization": f"Bearer {self.token}"}, timeout=60, trust_env=False
        )

    def __enter__(self):
        try:
            until(self._ready, "Ray to start")
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, *_):
        self.close()

    def backend(self, **settings):
        """This cluster as an entry under `backends`."""
        return {"type": "attached", "url": self.url, "token_file": str(self.token_file)} | settings

    def close(self):
        self.http.close()
        if self._process.poll() is None:
            os.kill(self._process.pid, signal.SIGKILL)
        self._process.wait()
        until(lambda: not kill_marked(self.name), "Ray's processes to end")
        shutil.rmtree(self._launch.folder, ignore_errors=True)

    def _ready(self):
        assert self._process.poll() is None, "Ray ended while it was starting"
        if not (self._launch.folder / "ray_current_cluster").exists():
            return False
        try:
            return self.http.get("/api/version").is_success
        except httpx2.TransportError:
            return False
