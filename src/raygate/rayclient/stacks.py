"""Fetches the stack of one process, which Ray's agent on its node takes with py-spy."""

import re

from raygate.rayclient.client import RayClient
from raygate.rayclient.errors import LogMissing
from raygate.rayclient.log_writer import USE_FILE

_LONGEST_STACK = 2**15
_LISTED_LINES = 1000
_THREAD = re.compile(r"^Thread \S+ \([\w+]+\):?", re.MULTILINE)
_ADVICE = {
    "Profiling is disabled": "its Ray has profiling turned off; start the head with RAY_DASHBOARD_ENABLE_PROFILING=1",
    "py-spy is not installed": "py-spy is not on the PATH of its Ray; install ray[default] in the cluster's image",
    "ermission": (
        "its machine forbids reading another process. On Kubernetes, add the capability SYS_PTRACE to Ray's "
        "container; elsewhere, set the sysctl kernel.yama.ptrace_scope to 0, or give py-spy cap_sys_ptrace"
    ),
}


class NoStack(Exception):
    """A process's stack cannot be taken. The message says why, and what setting would allow it."""


class Unreadable(NoStack):
    """The process has ended, or is not Python."""


async def stack_of(ray: RayClient, node: str, address: str, pid: int, tries: int) -> str:
    """Return the Python stacks of a process's threads, without ids, so that two processes at one place compare equal.

    py-spy sometimes fails on a live process, so it gets several `tries`. Raises NoStack or RayUnreachable.
    """
    # Older versions of Ray know a node here only by its address.
    query = {"node_id": node, "ip": address, "pid": pid, "native": 0, "subprocesses": 0}
    answer = await ray.http.request("GET", "/worker/traceback", params=query)
    if answer.status == 404:
        raise NoStack(f"its Ray {await ray.version()} has no route for stacks, or a proxy hides /worker/traceback")
    if not answer.ok:
        if advice := next((advice for words, advice in _ADVICE.items() if words in answer.text), None):
            raise NoStack(advice)
        if answer.status == 500 and tries > 1:
            return await stack_of(ray, node, address, pid, tries - 1)
        if answer.status == 500:
            raise Unreadable("py-spy could not read it; it may have just ended")
        answer.check()
    # Drop the text before the first thread, which contains the command line.
    threads = [thread.rstrip() for thread in _THREAD.split(answer.text)[1:] if "\n " in thread]
    text = "\n".join(f"Thread{thread}" for thread in threads) or "It runs no Python code."
    return text if len(text) <= _LONGEST_STACK else text[:_LONGEST_STACK].rpartition("\n")[0] + "\n    ..."


async def processes_of_command(ray: RayClient, node: str, submission_id: str) -> list[int]:
    """Return the process ids of a job's command, oldest first, as its log writer last listed them.

    They may include processes that are not Python.
    """
    try:
        lines = (await ray.log_file(node, USE_FILE, _LISTED_LINES)).split(b"\n")[:-1]
    except LogMissing:
        return []
    name = f"job-driver-{submission_id}.log ".encode()
    last = next((line for line in reversed(lines) if line.startswith(name)), b"")
    return [int(word) for word in last.split()[3:] if word.isdigit()]
