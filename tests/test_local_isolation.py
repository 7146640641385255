"""A local cluster stays on its machine, as strace and ss see it in a network namespace that has a way out."""

import ipaddress
import re
import shutil
import subprocess

import pytest

from tests.support.gateway import clean_environment

pytestmark = [pytest.mark.ray, pytest.mark.slow]

_NAMESPACES = ["unshare", "--map-root-user", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
# The interface leads nowhere, but gives Ray an outward address and a route to try.
_SESSION = """
set -e
ip link set lo up
ip link add outward type veth peer name nowhere
ip address add 192.0.2.2/24 dev outward
ip link set outward up
ip link set nowhere up
ip route add default via 192.0.2.1
strace -f --seccomp-bpf -qq -e trace=connect,sendto,sendmsg,sendmmsg -e signal=none -o ../calls sh -ec '
    trap "raygate down" EXIT
    raygate run -- python tasks.py
    ss -Hltun >../listeners'
ps -eo stat=,args= >../processes
"""
_PEER = re.compile(r'sin_addr=inet_addr\("([^"]+)"|"([^"]+)", &sin6_addr')
_TASKS = "import ray; print('sum', sum(ray.get([ray.remote(lambda: 21).remote() for _ in range(2)])))"


def is_loopback(address):
    parsed = ipaddress.ip_address(address.strip("[]").partition("%")[0])
    return (getattr(parsed, "ipv4_mapped", None) or parsed).is_loopback


def can_isolate():
    tools = all(map(shutil.which, ["strace", "ss", "ip", "unshare"]))
    return tools and subprocess.run([*_NAMESPACES, "true"], capture_output=True).returncode == 0


@pytest.mark.skipif(not can_isolate(), reason="needs strace, iproute2 and the right to make namespaces")
def test_a_local_cluster_contacts_nothing_outside_listens_on_loopback_and_leaves_no_process(tmp_path):
    (work := tmp_path / "work").mkdir()
    (work / "tasks.py").write_text(_TASKS)
    environment = clean_environment(RAYGATE_HOME=str(tmp_path / "state"), HOME=str(tmp_path))

    done = subprocess.run(
        [*_NAMESPACES, "bash", "-c", _SESSION], cwd=work, env=environment, capture_output=True, text=True
    )

    assert done.returncode == 0, done.stderr
    assert "sum 42" in done.stdout
    contacted = {v4 or v6 for v4, v6 in _PEER.findall((tmp_path / "calls").read_text())}
    assert contacted
    assert [address for address in contacted if not is_loopback(address)] == []
    listeners = [line.split()[4] for line in (tmp_path / "listeners").read_text().splitlines()]
    assert len(listeners) > 5
    assert [at for at in listeners if at.startswith("*") or not is_loopback(at.rpartition(":")[0])] == []
    alive = [line for line in (tmp_path / "processes").read_text().splitlines() if not line.startswith("Z")]
    assert [line for line in alive if not re.search(r" (bash -c|ps -eo)", line)] == []
