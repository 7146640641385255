"""`storage ls` and `get` give every file that a job on real Ray has written, or name it."""

import os

from tests.support.gateway import log_of
from tests.support.terminal import Terminal

NAMES = [f"odd/a{text}" for text in ("\xa0b", "\u3000b", "\u202fb", "\u200db", "\nb", "\n", "", "\\b", "%41?#", " ")]
NAMES.append("/".join(["deep"] * 100))
WRITER = """
import os, pathlib

def write(names):
    os.chdir(os.environ["RAYGATE_STORAGE"])
    for name in [*names, "bad/good", "bad/\\udcff", "bad/\\udcfe/inner", "bad/\\U0001f600"]:
        pathlib.Path(name).parent.mkdir(parents=True, exist_ok=True)
        pathlib.Path(name).write_bytes(os.fsencode(name))
    os.symlink("a", "odd/latest")
    os.mkfifo("odd/pipe")
"""


def files_in(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_every_entry_is_fetched_or_named(start_attached, tmp_path_factory, tmp_path):
    gateway = start_attached({"projects": {"default": {"storage": str(tmp_path_factory.mktemp("storage"))}}})
    cli, client = Terminal(tmp_path, gateway), gateway.client()
    code = cli.write("code/writer.py", WRITER).parent
    job = client.submit("writer:write", id="writer", arguments={"names": NAMES}, working_dir=code)
    assert job.wait().state == "succeeded", log_of(job)
    fetchable = {name: os.fsencode(name) for name in (*NAMES, "bad/good", "bad/\U0001f600")}
    left_out = ["bad/\\xfe", "bad/\\xff", "odd/latest", "odd/pipe"]

    assert {file["name"] for file in cli.json("storage ls writer")} == fetchable.keys()
    assert "left out odd/latest: it is a symbolic link" in cli("storage ls writer").stderr

    said = cli("storage get writer", code=1).stderr
    assert all(f"left out {name}: " in said for name in left_out) and "incomplete: 2 of" in said
    assert files_in(cli.folder / "writer") == fetchable
    assert "left out odd/pipe" in cli("storage get writer odd").stderr
    assert "it is a symbolic link" in cli("storage get writer odd/latest", code=1).stderr

    seen, params = [], {"limit": 1, "cursor": ""}
    while params["cursor"] is not None:
        page = gateway.http().get("/v1/jobs/writer/storage", params=params).json()
        seen += [entry["name"] for entry in page["items"] + page["left_out"]]
        params["cursor"] = page["next_cursor"]
    assert sorted(seen) == sorted([*fetchable, *left_out])
