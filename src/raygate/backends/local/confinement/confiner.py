"""Decides what a project's clusters and builds may reach, and whether this machine can hold them to it."""

import os
import shutil
import subprocess
import sys
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from raygate.backends.base import BackendContext
from raygate.backends.local import ports
from raygate.backends.local.config import LocalConfig
from raygate.backends.local.confinement import places, starting
from raygate.backends.local.confinement.starting import HOME, Confinement
from raygate.backends.local.confinement.view import TEMP, View, real
from raygate.backends.local.folders import ProjectFolders, os_user
from raygate.domain.config import storage_folders
from raygate.domain.errors import Unavailable

_WAY_OUT = "or set `confine: false` on the back end, which lets every job read the gateway's keys and others' work"
_NAMESPACES = (
    "run the gateway as root outside a container, or let its OS user make user namespaces "
    "(on Ubuntu: sysctl kernel.apparmor_restrict_unprivileged_userns=0)"
)


class Confiner:
    def __init__(self, config: LocalConfig, context: BackendContext) -> None:
        self._config = config
        self._context = context
        self._works = False

    @property
    def is_embedded(self) -> bool:
        return self._context.config().embedded

    def check(self) -> None:
        """Raise Unavailable, with what to set, unless this machine can confine. It is tried until it has worked."""
        if not self._works and (problem := self._try()):
            raise Unavailable(f"this machine cannot confine jobs: {problem}; {_WAY_OUT}")
        self._works = True

    def job_env(self) -> dict[str, str]:
        """Return the variables of a confined job. pip and uv still find the settings in the gateway's home."""
        has_settings = places.installer_settings(Path.home())
        return {"HOME": str(HOME)} | ({"XDG_CONFIG_DIRS": f"{Path.home()}/.config:/etc/xdg"} if has_settings else {})

    def for_cluster(
        self, folders: ProjectFolders, own: Path, own_ports: Collection[int], accelerators: bool
    ) -> Confinement:
        """Return the confinement of a cluster whose own folder is `own`."""
        if accelerators and not Path("/dev/nvidia-uvm").exists() and (program := shutil.which("nvidia-modprobe")):
            # CUDA runs this set-user-id program at its first use, which a confined process may not.
            subprocess.run([program, "-u", "-c=0"], capture_output=True)
        roots = [Path(root) for project, root in self._storage_roots() if project == folders.project]
        base = self._for_code(folders, accelerators=accelerators)
        writable = [*base.view.writable, own, folders.storage, *roots]
        view = replace(base.view, writable=writable, scratch=[HOME.parent], temp=own / "private-tmp")
        return replace(base, view=view, ports=own_ports)

    def for_build(self, folders: ProjectFolders) -> Confinement:
        """Return the confinement of an installer. Its home is empty but for its settings, and does not last."""
        base, home = self._for_code(folders, accelerators=False), Path(os_user(folders.run_as).pw_dir)
        if not folders.run_as and home in places.gateways_homes():
            return replace(base, view=replace(base.view, scratch=[home]))
        return base

    def for_upkeep(self, folders: ProjectFolders) -> Confinement:
        """Return the confinement of our own work on a project's caches, in which its jobs may have left links."""
        context, others = self._context, [Path(root) for _, root in self._storage_roots()]
        own = places.gateways_files(context.config(), context.data_dir, context.host.config_file)
        hidden = [*own, *places.gateways_homes(), Path("/run"), Path("/dev"), TEMP, *others]
        hidden += folders.of_all_projects if folders.run_as else ()
        # A Python that was installed right into a hidden folder must not open all of that.
        whole = set(map(real, hidden))
        python = [path for path in places.python() if real(path) not in whole]
        writable = [folders.caches, *places.devices(accelerators=False)]
        return Confinement(view=View(hidden=hidden, readable=python, writable=writable))

    def withheld_settings(self, folders: ProjectFolders) -> list[Path]:
        """Return the settings of pip and uv in the gateway's home that builds cannot see, as they hold credentials."""
        opened = [real(Path(path)) for path in self._config.readable]
        files = [] if folders.run_as else places.installer_settings(Path.home())
        return [
            file for file in filter(places.holds_credentials, files) if not any(map(real(file).is_relative_to, opened))
        ]

    def _for_code(self, folders: ProjectFolders, *, accelerators: bool) -> Confinement:
        view = self.for_upkeep(folders).view
        readable, writable = ([*map(Path, paths)] for paths in (self._config.readable, self._config.writable))
        settings = [file for file in places.installer_settings(Path.home()) if not places.holds_credentials(file)]
        services = places.system_services()
        view = replace(
            view,
            hidden=view.hidden + (places.roots_secrets() if os_user(folders.run_as).pw_uid == 0 else []),
            readable=[*view.readable, *services, *settings, *readable],
            writable=[*view.writable, *places.devices(accelerators=accelerators), *writable],
        )
        port = self._context.host.port
        return Confinement(view=view, sockets=[*services, *readable, *writable], ports=(), gateway_port=port)

    def _storage_roots(self) -> set[tuple[str, str]]:
        return {*storage_folders(self._context.config().projects).items(), *self._context.host.storage_folders}

    def _try(self) -> str | None:
        if sys.platform != "linux":
            return "that takes Linux; run the gateway there"
        if ports.kernel_hands_them_out():
            span = f"{ports.RESERVED[0]}-{ports.RESERVED[-1]}"
            return f"Linux may hand out the ports of clusters; run sysctl net.ipv4.ip_local_reserved_ports={span}"
        nothing = Confinement(view=View(hidden=[Path("/dev")]))
        trial = starting.start((), os_user(None), nothing, cwd=Path(os.sep), env={}, stderr=subprocess.PIPE)
        if (problem := starting.problem_of(trial)) is None:
            return None
        is_too_old = "landlock" in problem or "not implemented" in problem
        return f"{problem}; {'use Linux 6.7 or later, with Landlock turned on' if is_too_old else _NAMESPACES}"
