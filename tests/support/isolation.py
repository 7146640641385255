"""Running the user's commands under strace, in a network namespace that seems to have a way out."""

import ipaddress
import re
import shutil
import subprocess
from dataclasses import dataclass

import pytest

from tests.support.gateway import clean_environment

NAMESPACES = ["unshare", "--map-root-user", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
# The interface leads nowhere, but gives Ray an outward address and a route to try.
_WATCHED = """
set -e
ip link set lo up
ip link add outward type veth peer name nowhere
ip address add 192.0.2.2/24 dev outward
ip link set outward up
ip link set nowhere up
ip route add default via 192.0.2.1
strace -f --seccomp-bpf -qq -e trace=connect,sendto,sendmsg,sendmmsg -e signal=none -o ../calls sh -ec '
    trap "raygate down" EXIT
    eval "$1"
    ss -Hltunp >../listeners' sh "$1"
ps -eo stat=,args= >../processes
"""
_PEER = re.compile(r'sin_addr=inet_addr\("([^"]+)"|"([^"]+)", &sin6_addr')


def _can_isolate():
    tools = all(map(shutil.which, ["strace", "ss", "ip", "unshare"]))
    return tools and subprocess.run([*NAMESPACES, "true"], capture_output=True).returncode == 0


needs_isolation = pytest.mark.skipif(not _can_isolate(), reason="needs strace, iproute2 and the right to unshare")


@dataclass
class Watched:
    stdout: str
    contacted_outside: list[str]
    listeners: list[str]
    """Lines of `ss`, from just before `raygate down`."""
    left_running: list[str]

    @property
    def wide_listeners(self):
        places = {line: line.split()[4].rpartition(":")[0] for line in self.listeners}
        return [line for line, host in places.items() if host == "*" or not _is_loopback(host)]


def watch(script, work):
    """Run it in `work`, with an embedded gateway whose state lies beside that folder."""
    folder = work.parent
    environment = clean_environment(RAYGATE_HOME=str(folder / "state"), HOME=str(folder), no_proxy="*")
    command = [*NAMESPACES, "bash", "-c", _WATCHED, "bash", script]
    done = subprocess.run(command, cwd=work, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    contacted = {v4 or v6 for v4, v6 in _PEER.findall((folder / "calls").read_text())}
    assert contacted, "strace saw nothing"
    processes = (folder / "processes").read_text().splitlines()
    return Watched(
        done.stdout,
        [address for address in contacted if not _is_loopback(address)],
        (folder / "listeners").read_text().splitlines(),
        [line for line in processes if not re.search(r"^Z| (bash -c|ps -eo)", line)],
    )


def _is_loopback(address):
    parsed = ipaddress.ip_address(address.strip("[]").partition("%")[0])
    return (getattr(parsed, "ipv4_mapped", None) or parsed).is_loopback
