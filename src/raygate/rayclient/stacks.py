"""The stack of one process, which Ray's agent on its node takes with py-spy."""

import re

from raygate.rayclient.client import RayClient
from raygate.rayclient.errors import LogMissing

_LONGEST_STACK = 2**15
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
    """It says why, and what to allow."""


async def stack_of(ray: RayClient, node: str, address: str, pid: int) -> str:
    """Its threads, with nothing that differs between two processes at the same place. Raises RayUnreachable too."""
    # Older versions of Ray know a node here only by its address.
    query = {"node_id": node, "ip": address, "pid": pid, "native": 0, "subprocesses": 0}
    answer = await ray.http.request("GET", "/worker/traceback", params=query)
    if answer.status == 404:
        raise NoStack(f"its Ray {await ray.version()} has no route for stacks, or a proxy hides /worker/traceback")
    if not answer.ok:
        if advice := next((advice for words, advice in _ADVICE.items() if words in answer.text), None):
            raise NoStack(advice)
        if answer.status == 500:
            raise NoStack("py-spy could not read it; it may have just ended")
        answer.check()
    # What comes before the threads has the command line.
    threads = [thread.rstrip() for thread in _THREAD.split(answer.text)[1:] if "\n " in thread]
    text = "\n".join(f"Thread{thread}" for thread in threads) or "It runs no Python code."
    return text if len(text) <= _LONGEST_STACK else text[:_LONGEST_STACK].rpartition("\n")[0] + "\n    ..."


async def pythons_of_command(ray: RayClient, node: str, submission_id: str) -> list[int]:
    """The Python processes that a job's command has started, as its log writer last listed them."""
    try:
        listed = await ray.log_file(node, f"raygate/job-driver-{submission_id}.log.pids", lines=1, limit=2**12)
    except LogMissing:
        return []
    return [int(word) for word in listed[: 2**12].split() if word.isdigit()]
