import random

import pytest

from tests.support.flaky_link import FlakyLink

CONTENT = random.Random(0).randbytes(3 * 2**20)


def test_put_ls_get_and_rm(cli):
    cli.write("local/model.bin", CONTENT)
    assert "stored model.bin (3Mi)" in cli("file put local/model.bin").stderr
    cli("file put local/model.bin runs/1/")
    cli("file put - 'runs/a b?#%é.txt'", stdin="text")
    assert [file["name"] for file in cli.json("file ls runs/")] == ["runs/1/model.bin", "runs/a b?#%é.txt"]
    assert cli.column("file ls model", "SIZE") == ["3Mi"]

    cli("file get runs/1/model.bin")
    cli("file get model.bin local/copy.bin")
    cli("file get 'runs/a b?#%é.txt' local")
    assert (cli.folder / "model.bin").read_bytes() == (cli.folder / "local/copy.bin").read_bytes() == CONTENT
    assert (cli.folder / "local/a b?#%é.txt").read_text() == "text"
    assert cli("file get model.bin -").stdout_bytes == CONTENT

    assert "no file missing" in cli.error("file rm missing model.bin")
    assert len(cli.json("file ls")) == 2


def test_pipes(cli):
    done = cli.shell("seq 200000 | raygate file put - numbers; raygate file get numbers - | head -1 || echo code $?")
    assert done.stdout == "1\ncode 141\n"
    assert "Error" not in done.stderr
    assert cli.shell("raygate file get numbers /dev/stdout | tail -1").stdout == "200000\n"


def test_a_terminal_shows_how_far_a_transfer_is(cli):
    cli.write("model.bin", CONTENT)
    for line in ("file put model.bin", "file get model.bin"):
        shown, code = cli.on_a_screen(line)
        assert code == 0 and "100% " in shown


def test_a_cut_upload_is_repeated_and_a_cut_download_spoils_nothing(cli, held):
    cli.write("model.bin", CONTENT)
    with FlakyLink(held) as link:
        link.cut_request(b"PUT /v1/files")
        cli("file put model.bin", RAYGATE_ADDRESS=link.url)
        old = cli.write("model.bin", "old")
        link.cut_reply_at(CONTENT[2**20 :][:2])
        assert "try again" in cli.error("file get model.bin", RAYGATE_ADDRESS=link.url)
        assert link.cuts == 2
    assert old.read_text() == "old" and list(cli.folder.iterdir()) == [old]
    assert cli("file get model.bin -").stdout_bytes == CONTENT


@pytest.mark.parametrize(
    ("line", "code", "words"),
    [
        ("put missing.txt", 2, "does not exist"),
        ("put -", 2, "give a name"),
        ("put small.txt ../up.txt", 1, "write it like data/train.csv"),
        ("put small.txt /top.txt", 1, "write it like data/train.csv"),
        ("put large.bin", 1, "8Mi"),
        ("get missing.txt", 1, "raygate file ls"),
        ("get small.txt nowhere/small.txt", 1, "cannot write nowhere/small.txt"),
    ],
)
def test_a_mistake_is_named(cli, line, code, words):
    cli.write("small.txt", "small")
    cli.write("large.bin", bytes(20 * 2**20))
    cli("file put small.txt")
    assert words in cli.error(f"file {line}", code)
    assert cli.column("file ls", "NAME") == ["small.txt"]
