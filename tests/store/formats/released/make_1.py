"""Save 1.tar.xz beside this file: the data folder of a server of format 1, with a job in each state.

Its key and tokens are made for it, and open nothing else. All that this imports must be the release's:

    git archive 8513238 | tar -x -C FOLDER && cd FOLDER && PYTHONPATH=src:. python PATH/TO/make_1.py
"""

import json
import tarfile
import tempfile
from pathlib import Path

from tests.support.backups import unstarted
from tests.support.gateway import log_of, reaches
from tests.support.history import CONFIG, history_of, make_history
from tests.support.stand_in import StandIn
from tests.support.waiting import until


def leave_jobs_under_way(client):
    for name, timeout in (("hour", "1h"), ("another-hour", "1h"), ("day", "1d"), ("unlimited", None)):
        client.submit("true", id=name, queue="later", timeout=timeout)
    running = client.submit("echo so far; hold", id="running", retries=0, metadata={"team": "vision"})
    stopping = client.submit("linger 3600; echo lingering; hold", id="stopping")
    until(lambda: log_of(running) and log_of(stopping))
    reaches(running, "running")
    reaches(stopping, "running")
    stopping.stop()
    starting = client.submit("setup 3600", id="starting", retries=0, start_timeout="36500d")
    until(lambda: [attempt for attempt in starting.attempts() if attempt.dispatched_at])


def save(folder, stand_in):
    with unstarted(folder, CONFIG, "local", prepare=stand_in.prepare) as gateway:
        tokens = make_history(gateway.start())
        leave_jobs_under_way(gateway.client(tokens[0]))
        (folder / "seen.json").write_text(json.dumps({"tokens": tokens, "history": history_of(gateway)}))
        gateway.stop()
    (gateway.data_dir / "server.json").unlink()
    with tarfile.open(Path(__file__).with_name("1.tar.xz"), "x:xz") as archive:
        for name in ("data", "seen.json"):
            archive.add(folder / name, name)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, StandIn() as stand_in:
        save(Path(scratch), stand_in)
