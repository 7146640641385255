"""What differs between two jobs, and their code."""

import html
import random
import re
import subprocess
import time

import pytest

from raygate.domain.errors import Forbidden, NotFound
from raygate.domain.jobs.differences import NoLines, hunks
from raygate.features.inspecting.code import LARGEST_FILE, MOST_FILES
from raygate.sdk.packaging.git import commit_of
from tests.support.packages import tar_of, write_folder
from tests.support.stand_in import StandIn, roomy
from tests.support.terminal import Terminal

MARKUP = "<img src=x>"


@pytest.fixture(scope="module")
def site(start_for_module):
    with StandIn() as stand_in:
        yield start_for_module(roomy({"projects": {"guests": {}}}), prepare=stand_in.prepare)


@pytest.fixture
def cli(site, tmp_path):
    return Terminal(tmp_path, site, site.token_for("ada"))


def git(folder, *words):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    return subprocess.check_output(["git", *identity, *words], cwd=folder, text=True).strip()


def commit_all(folder):
    git(folder, "init", "-q")
    git(folder, "add", ".")
    git(folder, "commit", "-qm", "Save")
    return git(folder, "rev-parse", "HEAD")


def listed(diff):
    return {(change.section, change.name): (change.before, change.after) for change in diff.changes}


def test_every_part_that_differs_is_shown(cli):
    cli.write("train.py", "import model\nRATE = 0.1\nmodel.fit(RATE)\n")
    cli.write("old.txt", "gone\n")
    cli.write("same.txt", "same\n")
    commit = commit_all(cli.folder)
    cli("""run --id good -e SEED=1 -e KEPT=1 --args '{"net": {"depth": 2, "width": 8}}' -- true""")
    cli.write("train.py", "import model\nRATE = 10\nmodel.fit(RATE)\n")
    (cli.folder / "old.txt").unlink()
    cli.write("data.bin", b"\0\1")
    cli(
        """run --id bad -e SEED=2 -e KEPT=1 --args '{"net": {"depth": 3, "width": 8}}' --cpus 2 --retries 0 \
        --timeout 1m 'exit 3'""",
        code=3,
    )

    assert cli("diff good bad").stdout == (
        "--- good\n+++ bad\n\n"
        "Command\n  command: true -> exit 3\n\n"
        f"Code\n  git commit: {commit} -> {commit}-dirty\n\n"
        "Variables\n  SEED: 1 -> 2\n\n"
        "Arguments\n  net.depth: 2 -> 3\n\n"
        "Cluster\n  charge: 1 cpu -> 2 cpu\n  cpus: 2 (added)\n\n"
        "Options\n  timeout: 1m (added)\n\n"
        "File data.bin (added; it is not text)\n\n"
        "File old.txt (removed)\n@@ -1,1 +0,0 @@\n-gone\n\n"
        "File train.py (changed)\n@@ -1,3 +1,3 @@\n import model\n-RATE = 0.1\n+RATE = 10\n model.fit(RATE)\n"
    )
    assert "Nothing that is on record differs" in cli("diff good good").stdout
    assert commit in cli("status good").stdout
    assert "Job nothing does not exist" in cli.error("diff nothing bad")


def test_private_values_and_lines_go_only_to_those_who_may_see_them(site, tmp_path):
    ada, bob, viewer = (site.token_for(*who) for who in (["ada"], ["bob"], ["eve", "default", "viewer"]))
    for number in (1, 2):
        site.client().set_secret("ROTATED", f"the value number {number}")
        folder = write_folder(tmp_path, {"key.txt": f"line-{number}"})
        options = {"env": {"KEY": f"private-{number}"}, "secrets": ["ROTATED"], "working_dir": folder}
        site.client(ada).submit("true", id=f"private-job-{number}", **options).wait()

    own, others, viewers = (site.client(t).job("private-job-2").diff("private-job-1") for t in (ada, bob, viewer))
    assert listed(own)["variables", "KEY"] == ("private-1", "private-2")
    assert listed(own)["variables", "ROTATED"] == ("a secret", "a secret, set again between the two")
    assert listed(others)["variables", "KEY"] == listed(viewers)["variables", "KEY"] == ("<redacted>", "<redacted>")
    assert "+line-2" in others.files[0].lines
    assert (viewers.files[0].path, viewers.files[0].lines) == ("key.txt", [])
    page = site.http(ada).get("/jobs/private-job-2/diff?since=private-job-1").text
    assert "KEY" in page
    assert "private-1" not in page


def test_a_guest_is_shown_nothing_of_a_programs_code(site, tmp_path):
    owner, guest = site.client(), site.client(site.token_for("gus", "guests"))
    for version in (1, 2):
        write_folder(tmp_path, {f"hidden-{version}.py": "hidden"})
        owner.push_program("tool", f"echo hidden-{version}", working_dir=tmp_path, env={f"HIDDEN_{version}": "x"})
    owner.share_program("tool", "guests")
    guest.run_program("default/tool@1", {"size": 1}).wait()
    job = guest.run_program("default/tool@2", {"size": 2})
    job.wait()

    diff = job.diff()
    assert listed(diff) == {
        ("command", "program"): ("default/tool@1", "default/tool@2"),
        ("arguments", "size"): ("1", "2"),
    }
    assert "hidden" not in repr(diff).lower()
    with pytest.raises(Forbidden, match="not shared"):
        job.get_code(tmp_path / "fetched")


def test_a_failed_jobs_page_links_to_its_difference_from_the_last_success(site, tmp_path):
    client, browser = site.client(), site.http()
    for command, text in (("true", "first"), ("true", "second"), ("exit 1", MARKUP)):
        write_folder(tmp_path, {f"{MARKUP}.txt": text})
        client.push_program("nightly", command, working_dir=tmp_path)
        client.run_program("nightly", id=f"nightly-{len(text)}").wait()
    client.submit("true", id="unrelated").wait()

    link = re.search(r'href="([^"]+)">What changed since nightly-6', browser.get("/jobs/nightly-11").text)[1]
    page = browser.get(html.unescape(link)).text
    assert "-second" in page
    assert f"+{html.escape(MARKUP)}" in page
    assert MARKUP not in page
    with pytest.raises(NotFound, match="name two jobs"):
        client.job("nightly-5").diff()


def test_a_scheduled_job_is_compared_with_its_schedules_last_success(site, cli):
    cli("schedule set hourly --cron '0 0 1 1 *' --no-working-dir -- true")
    cli("schedule run hourly")
    cli("schedule set hourly --cron '0 0 1 1 *' --no-working-dir 'exit 4'")
    cli("schedule run hourly", code=4)
    failed, succeeded = (tick.job for tick in site.client().schedule_ticks("hourly"))
    assert cli(f"diff {failed}").stdout.startswith(f"--- {succeeded}\n+++ {failed}\n")


def test_code_comes_back_as_it_was_sent(site, cli):
    cli.write("bin/run.sh", "echo\r\n").chmod(0o755)
    cli.write("données.txt", "é")
    cli("run --id sent -- true")
    cli("code sent ../copy")
    assert subprocess.run(["diff", "-r", cli.folder, cli.folder.parent / "copy"]).returncode == 0
    assert (cli.folder.parent / "copy/bin/run.sh").stat().st_mode & 0o100
    assert "is not empty" in cli.error("code sent ../copy")
    cli("run --id bare --no-working-dir -- true")
    assert "no folder was uploaded" in cli.error("code bare ../none")
    assert not (cli.folder.parent / "none").exists()


def test_tar_archives_from_rays_client_are_compared_and_fetched(site, tmp_path):
    client = site.client()
    for name in ("one", "two"):
        site.http().put(f"/v1/packages/{name}.tar.gz", content=tar_of({"./a.py": name.encode()})).raise_for_status()
        client.submit("true", id=f"tar-{name}", working_dir=f"gcs://{name}.tar.gz")
    assert client.job("tar-two").diff("tar-one").files[0].lines == ["@@ -1,1 +1,1 @@", "-one", "+two"]
    client.job("tar-two").get_code(tmp_path / "copy")
    assert (tmp_path / "copy/a.py").read_text() == "two"


def test_a_large_difference_is_cut_with_a_note(site, tmp_path):
    client = site.client()
    client.submit("true", id="small")
    write_folder(tmp_path, {"a-large.txt": "x\n" * LARGEST_FILE} | {f"f{n}": "x" for n in range(MOST_FILES)})
    diff = client.submit("true", working_dir=tmp_path).diff("small")
    assert (len(diff.files), diff.files[0].note) == (MOST_FILES, "it is larger than 1Mi")
    assert diff.notes == ["501 files differ, of which the first 500 are listed"]


def test_hunks_are_those_that_patch_applies(tmp_path):
    chance = random.Random(0)
    for _ in range(20):
        old, new = ("".join(f"{chance.randrange(9)}\n" for _ in range(chance.randrange(30))) for _ in "ab")
        (tmp_path / "file").write_text(old)
        patch = "".join(f"{line}\n" for line in ["--- a/file", "+++ b/file", *hunks(old.encode(), new.encode(), 1e18)])
        subprocess.run(["git", "apply"], input=patch, text=True, cwd=tmp_path, check=True)
        assert (tmp_path / "file").read_text() == new


@pytest.mark.parametrize(
    ("new", "seconds", "words"),
    [
        (b"\xef\xbb\xbfa\r\nb\r\n", 60, "only its line endings"),
        (b"a\n" * 30_000, 60, "more than 20,000 lines"),
        (b"b\na\n", -1, "took too long"),
    ],
    ids=["endings", "long", "slow"],
)
def test_where_lines_would_not_help_it_says_why(new, seconds, words):
    with pytest.raises(NoLines, match=words):
        hunks(b"a\nb\n", new, time.monotonic() + seconds)


def test_the_commit_is_that_of_the_folder_alone(tmp_path):
    write_folder(tmp_path, {"job/a.py": "", "job/out.log": "", "other.py": "", "scratch/deep/b.py": ""})
    (tmp_path / ".gitignore").write_text("scratch\n*.log\n")
    git(tmp_path, "init", "-q")
    assert commit_of(tmp_path) is None
    commit = commit_all(tmp_path)
    (tmp_path / "other.py").write_text("changed")
    assert (commit_of(tmp_path / "job"), commit_of(tmp_path)) == (commit, f"{commit}-dirty")
    assert commit_of(tmp_path / "scratch") is commit_of(tmp_path / "scratch/deep") is None
    (tmp_path / "job/new.py").write_text("")
    assert commit_of(tmp_path / "job") == f"{commit}-dirty"


def test_pipelines_and_members_are_compared_too(site, cli):
    for name, value in (("first", 1), ("second", 2)):
        cli.write("step.py", f"V = {value}\n")
        cli.write(
            "job.yaml",
            f"""
            runtime_env: {{working_dir: .}}
            steps:
              one: {{command: echo {value}, runtime_env: {{env_vars: {{KEY: private-{value}}}}}}}
              many: {{command: "true", each: [{{rate: 0}}, {{rate: {value}}}]}}
            """,
        )
        cli(f"run --id {name} -f job.yaml")
    other = site.client(site.token_for("bob"))
    whole = other.job("second").diff("first")
    assert listed(whole)["command", "one.command"] == ("echo 1", "echo 2")
    assert listed(whole)["variables", "one.KEY"] == ("<redacted>", "<redacted>")
    assert "step.py" in [file.path for file in whole.files]
    assert "private" not in repr(whole.changes)
    assert listed(other.job("second_many_1").diff("first_many_1"))["arguments", "rate"] == ("1", "2")
    assert listed(other.job("second_one").diff("first_one"))["variables", "KEY"] == ("<redacted>", "<redacted>")
