"""Saves a data set of the present format beside this file: a backup, and what the API said of it.

Its key and tokens are made for it, and open nothing else.
"""

import json
import tarfile
import tempfile
from pathlib import Path

from tests.support.backups import back_up, unstarted
from tests.support.history import CONFIG, history_of, make_history
from tests.support.release import format_of
from tests.support.stand_in import StandIn


def save(folder, stand_in):
    with unstarted(folder / "gateway", CONFIG, "local", prepare=stand_in.prepare) as gateway:
        tokens = make_history(gateway.start())
        (folder / "seen.json").write_text(json.dumps({"tokens": tokens, "history": history_of(gateway)}))
        back_up(gateway, folder / "backup")
        number = format_of(gateway)
    with tarfile.open(Path(__file__).with_name(f"{number}.tar.xz"), "x:xz") as archive:
        for name in ("backup", "seen.json"):
            archive.add(folder / name, name)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, StandIn() as stand_in:
        save(Path(scratch), stand_in)
