"""Publishing and sharing programs. `tests/examples` runs one."""

import io
import json
import tarfile
import zipfile

import pytest

SCHEMA = {"type": "object", "properties": {"sizes": {"type": "array", "items": {"type": "integer"}}}}


def test_each_push_is_a_new_version(cli):
    cli.write("train.py", "one")
    cli.write("schema.json", json.dumps(SCHEMA).encode("utf-8-sig"))
    assert cli("program push train --description 'The first' --schema schema.json -- train:main").stdout == "train@1\n"
    assert cli("program push train --retries 2 -e KEY=hidden -- python train.py --fast").stdout == "train@2\n"
    assert cli.column("program ls", "VERSION") == ["2"]
    assert cli.column("program ls train", "VERSION") == ["2", "1"]
    first = cli("program show train@1").stdout
    assert "The first" in first and "train:main" in first and '"integer"' in first
    latest = cli.json("program show train")
    assert (latest["spec"]["command"], latest["spec"]["retries"]) == ("python train.py --fast", 2)
    assert "hidden" not in json.dumps(latest)

    cli("""program run train@1 -d --id old --queue batch --priority 4 --args '{"sizes": [1]}'""")
    job = cli.json("status old")
    assert (job["program"], job["queue"], job["priority"]) == (f"{cli.project}/train@1", "batch", 4)
    assert job["arguments"] == {"sizes": [1]}
    cli("program rm train")
    assert cli.json("program ls") == []


def test_arguments_that_miss_the_schema_are_refused_with_their_path(cli):
    cli(f"program push train --schema '{json.dumps(SCHEMA)}' -- train:main")
    assert "arguments.sizes[1]" in cli.error("""program run train --args '{"sizes": [1, "two"]}'""", 125)
    assert cli.json("ls") == []


def test_a_past_job_becomes_a_program(cli):
    cli.write("train.py", "")
    cli("run -d --id trial --timeout 1m --args '{\"n\": 1}' -- python train.py")
    assert "takes the job as it is" in cli.error("program push train --from-job trial --retries 0", 2)
    cli("program push train --from-job trial --description Promoted")
    spec, tried = cli.json("program show train")["spec"], cli.json("status trial")["spec"]
    assert [spec[key] for key in ("command", "timeout", "runtime_env")] == ["python train.py", 60, tried["runtime_env"]]


def test_sharing(cli, new_user):
    guest, name = new_user(), f"{cli.project}/train"
    cli("program push train -- train:main")
    assert "unknown program" in guest.error(f"program run {name}", 125)
    assert f"raygate program run {name}" in cli(f"program share train {guest.project}").stderr
    assert guest.project in cli("program show train").stdout
    assert guest.column("program ls", "PROJECT") == guest.column(f"program ls {name}", "PROJECT") == [cli.project]
    assert "train:main" not in guest(f"program show {name}").stdout
    guest(f"program run {name}@1 --detach")
    cli(f"program share train {guest.project} --revoke")
    assert guest.json("program ls") == []


@pytest.mark.parametrize(
    ("line", "code", "words"),
    [
        ("run trian", 125, "did you mean 'train'?"),
        ("run train@9", 125, "its latest is 1"),
        ("run train@latest", 125, "write NAME, NAME@3 or PROJECT/NAME@3"),
        ("rm train@1", 1, "give its name alone"),
        ("push My_Program -- true", 1, "lower-case letters"),
        ("push other", 2, "give a command"),
        ("""push other --schema '{"type": "objet"}' -- true""", 1, "objet"),
        ("push other --image example.com/any:1 -- main:run", 1, "image"),
        ("share train nowhere", 1, "unknown project"),
    ],
)
def test_a_mistake_is_named(cli, line, code, words):
    cli("program push train -- true")
    assert words in cli.error(f"program {line}", code)
    assert cli.column("program ls", "NAME") == ["train"]


def test_an_archive_is_sent_in_place_of_the_folder(cli):
    script = cli.write("main.py", "print(1)")
    with tarfile.open(cli.folder / "code.tar", "w") as tar, zipfile.ZipFile(cli.folder / "code.zip", "w") as zipped:
        tar.add(script, "main.py")
        zipped.write(script, "main.py")
    for archive in ("code.tar", "code.zip"):
        assert archive in cli(f"program push report --archive {archive} -- python main.py").stderr
        assert cli.json("program show report")["spec"]["runtime_env"]["working_dir"].endswith(".zip")


def test_an_archive_whose_path_leaves_its_folder_is_refused(cli):
    with tarfile.open(cli.folder / "bad.tgz", "w:gz") as tar, zipfile.ZipFile(cli.folder / "bad.zip", "w") as zipped:
        tar.addfile(tarfile.TarInfo("../outside"), io.BytesIO())
        zipped.writestr("../outside", "")
    for archive in ("bad.tgz", "bad.zip"):
        assert "'../outside' leaves" in cli.error(f"program push report --archive {archive} -- true")
    assert cli.json("program ls") == []
