"""On PYTHONPATH, it keeps another project's Python on loopback and from starting Ray. It notes each try in a file."""

import os
import sys

_OWN_HOSTS = {None, "", "localhost", "127.0.0.1", "::1", os.uname().nodename}


def _confine(event, arguments):
    match event, arguments:
        case ("socket.connect" | "socket.sendto", (_, (host, *_))) | ("socket.getaddrinfo", (host, *_)):
            refused = host not in _OWN_HOSTS and host
        case "subprocess.Popen", (program, *_):
            refused = str(program).endswith(("gcs_server", "raylet")) and program
        case _:
            return
    if refused:
        with open(os.environ["REFUSALS_FILE"], "a") as refusals:  # noqa: PTH123
            print(event, refused, file=refusals)
        raise PermissionError(f"a test may not reach or start {refused}")


sys.addaudithook(_confine)
