"""How local clusters are sized. The kernel's files are laid out here as each kind of machine has them."""

import asyncio
import os
import sys
import threading
from types import SimpleNamespace

import psutil
import pytest

from raygate.backends.base import BackendContext
from raygate.backends.local import backend, launch, machine
from tests.backends.configs import cluster_spec, configure

GI = 2**30
V2 = ["/ {0} rw shared:9 - cgroup2 cgroup2 rw,nsdelegate"]
V1 = [
    "{1} {0}/cpuset rw - cgroup cgroup rw,cpuset",
    "{1} {0}/cpu rw - cgroup cgroup rw,cpu,cpuacct",
    "{1} {0}/memory rw - cgroup cgroup rw,memory",
]


@pytest.fixture
def host(tmp_path, monkeypatch):
    """A machine with 64 cores and 256Gi."""
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=256 * GI))
    monkeypatch.setattr(machine, "_PROCESS", tmp_path / "proc")
    monkeypatch.setattr(machine, "_DEVICES", tmp_path / "dev")
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    machine._count_wsl_gpus.cache_clear()

    def with_files(files):
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{content}\n")
            (tmp_path / name).chmod(0o755)
        return machine.this_machine()

    return with_files


def v1_cpu(folder, quota):
    return {f"cpu/{folder}/cpu.cfs_quota_us": quota, f"cpu/{folder}/cpu.cfs_period_us": 100_000}


@pytest.mark.parametrize(
    ("groups", "mounts", "root", "files", "cpu", "memory"),
    [
        ("0::/", V2, "", {"cpu.max": "250000 100000", "memory.max": 4 * GI}, 2, 4),
        ("0::/", V2, "", {"cpu.max": "50000 100000", "memory.max": "max"}, 1, 256),
        ("0::/", V2, "", {"cpu.max": "9900000 100000", "memory.max": 999 * GI}, 64, 256),
        (
            "0::/a/b:c",
            V2,
            "",
            {
                "a/cpu.max": "150000 50000",
                "a/b:c/cpu.max": "max 100000",
                "a/memory.max": 9 * GI,
                "a/b:c/memory.max": 8 * GI,
            },
            3,
            8,
        ),
        ("0::/../other", V2, "", {"cpu.max": "100000 100000", "memory.max": GI}, 64, 256),
        (
            "5:cpuset:/\n4:memory:/a/b\n3:cpu,cpuacct:/c/d\n0::/",
            V1,
            "/",
            v1_cpu("c", 400_000)
            | v1_cpu("c/d", -1)
            | {"memory/a/memory.limit_in_bytes": 2 * GI, "memory/a/b/memory.limit_in_bytes": 2**63 - 4096},
            4,
            2,
        ),
        (
            "4:memory:/docker/id\n3:cpu,cpuacct:/docker/id",
            V1,
            "/docker/id",
            v1_cpu(".", 600_000) | {"memory/memory.limit_in_bytes": 5 * GI},
            6,
            5,
        ),
    ],
    ids=["v2", "under one cpu", "above the host", "v2 ancestors", "outside the mount", "v1 ancestors", "v1 container"],
)
def test_the_tightest_limit_of_the_cgroup_and_its_ancestors_counts(
    host, tmp_path, groups, mounts, root, files, cpu, memory
):
    mountinfo = "\n".join(f"36 27 0:32 {mount.format(tmp_path / 'sys', root)}" for mount in mounts)
    limits = {f"sys/{name}": content for name, content in files.items()}
    found = host({"proc/cgroup": groups, "proc/mountinfo": mountinfo} | limits)
    assert (found.cpu, found.memory) == (cpu, memory * GI)


def test_without_cgroups_the_whole_machine_counts(host):
    found = host({"dev/nvidia0": "", "dev/nvidia1": "", "dev/nvidiactl": ""})
    assert (found.cpu, found.memory, found.gpus) == (64, 256 * GI, ("0", "1"))


def test_on_wsl2_nvidias_driver_counts_the_gpus(host):
    program = "#!/bin/sh\necho 'GPU 0: NVIDIA RTX A4000 (UUID: GPU-1)'; echo 'GPU 1: NVIDIA RTX A4000 (UUID: GPU-2)'"
    assert host({"dev/dxg": "", "bin/nvidia-smi": program}).gpus == ("0", "1")


def test_on_wsl2_a_gpu_of_another_make_is_not_offered(host):
    assert host({"dev/dxg": ""}).gpus == ()


@pytest.mark.parametrize(("platform", "size"), [("darwin", 2 * GI), ("linux", 3 * GI)])
def test_the_object_store_stays_within_what_ray_allows_on_macos(monkeypatch, tmp_path, platform, size):
    monkeypatch.setattr(launch, "_SHARED_MEMORY", tmp_path / "absent")
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", platform)
        flags = launch._resource_flags(SimpleNamespace(resources={"memory": 10 * GI}, gpus=[]))
    assert f"--object-store-memory={size}" in flags


def test_starts_leave_the_event_loop_free_and_never_share_a_gpu(monkeypatch, tmp_path):
    loop_ran, given = threading.Event(), []

    def start_head(launch, _output):
        assert loop_ran.wait(60)
        given.extend(launch.gpus)
        return SimpleNamespace(pid=os.getpid())

    monkeypatch.setattr(backend, "start_head", start_head)
    monkeypatch.setattr(backend, "_SHORT_TEMP", tmp_path)
    config = configure(
        backends={"local": {"type": "local", "gpus": ["0", "1"]}}, profiles={"default": {"shared": False}}
    )
    spec = cluster_spec(config, gpus=1)

    async def let_go():
        await asyncio.sleep(0)
        loop_ran.set()

    async def start_three():
        context = BackendContext(lambda: config, "", tmp_path)
        starts = [backend.LocalBackend(config.backends["local"], context).ensure(name, spec, "t") for name in "abc"]
        await asyncio.gather(*starts, let_go())

    asyncio.run(start_three())
    assert given == ["0", "1"]
