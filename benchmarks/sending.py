"""The row for the loop of editing a line and running again, in a large folder."""

import contextlib
import itertools
import random
import subprocess
import tempfile
from functools import partial
from pathlib import Path
from statistics import median

import httpx2

from benchmarks.figures import Figure
from benchmarks.meters import medians, timed
from tests.support.gateway import clean_environment
from tests.support.relay import Relay
from tests.support.waiting import PATIENCE

_SOURCE_SIZE = 10_000
_DATA_FILES = 4


def edit(pair, quick):
    megabytes = 5 if quick else 50
    commands = {pair.ours: ["raygate", "run"], pair.stock: ["ray", "job", "submit", "--working-dir", "."]}
    edits, sent = itertools.count(), {server: [] for server in commands}
    with tempfile.TemporaryDirectory() as home, tempfile.TemporaryDirectory() as temporary:
        folder = _fill(Path(temporary), megabytes * 10**6)

        def edit_and_run(server):
            number = next(edits)
            (folder / "main.py").write_text(f"print('edit', {number})\n")
            with contextlib.closing(Relay(httpx2.URL(server.url).port)) as relay:
                url = relay.in_place_of_server(server.url)
                env = clean_environment(
                    RAYGATE_HOME=home,
                    RAYGATE_ADDRESS=url,
                    RAYGATE_TOKEN=server.token,
                    RAY_API_SERVER_ADDRESS=url,
                    RAY_AUTH_MODE="token",
                    RAY_AUTH_TOKEN=server.token,
                )
                seconds = timed(partial(_run, commands[server], folder, env, f"edit {number}\n"))
                sent[server].append(relay.sent / 1000)
            return seconds

        for server in commands:
            edit_and_run(server)
        ours, stock = medians(1 if quick else 3, *(partial(edit_and_run, server) for server in commands))
    our_kb, stock_kb = (median(sizes[1:]) for sizes in sent.values())
    measure = f"A one-line edit in a {megabytes} MB folder, run again"
    yield Figure(f"{measure}: sent by the client", our_kb, "kB", stock_kb, under=1000)
    yield Figure(f"{measure}: time", ours, "s", stock, times_better=5)


def _run(command, folder, env, expected):
    options = {"env": env, "cwd": folder, "check": True, "capture_output": True, "text": True, "timeout": PATIENCE}
    assert expected in subprocess.run([*command, "--", "python", "main.py"], **options).stdout


def _fill(folder, size):
    """A fifth of it in small files of text, and the rest in a few that do not compress."""
    chance = random.Random(0)
    words = [chance.randbytes(4).hex() for _ in range(500)]
    for number in range(size // 5 // _SOURCE_SIZE):
        (package := folder / f"package_{number // 50}").mkdir(exist_ok=True)
        (package / f"module_{number}.py").write_text(" ".join(chance.choices(words, k=_SOURCE_SIZE))[:_SOURCE_SIZE])
    for number in range(_DATA_FILES):
        (folder / f"data_{number}.bin").write_bytes(chance.randbytes(size * 4 // 5 // _DATA_FILES))
    return folder
