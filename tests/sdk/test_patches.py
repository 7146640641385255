"""Sending only the files that the gateway lacks, and what the gateway makes of a patch."""

import hashlib
import json
import random
import zipfile
from contextlib import closing

import pytest

from raygate import Client
from raygate.domain.environments.packages import name_of_files
from raygate.sdk.errors import TooLarge
from raygate.sdk.packaging.packages import Files, working_dir_package
from raygate.services.environments import patches
from raygate.store.content import packages
from tests.support.backups import back_up, restored
from tests.support.flaky_link import FlakyLink
from tests.support.gateway import log_of
from tests.support.packages import zip_of
from tests.support.stand_in import roomy
from tests.support.storage import blob_keys, database_of
from tests.support.waiting import until

LARGE = 200_000
LITTLE = 10_000
_PROJECTS = [f"team-{number}" for number in range(40)]


def noise(seed, size=LARGE):
    return random.Random(seed).randbytes(size)


def digest(content):
    return hashlib.sha256(content).hexdigest()


class User:
    """With a folder that holds one large file."""

    def __init__(self, gateway, project, folder, link):
        token = gateway.token_for("user", project)
        self.gateway, self.project, self.folder, self.link = gateway, project, folder, link
        self.http, self.client = gateway.http(token), Client(link.url, token)
        self.write({"main.py": b"one", "data/large.bin": noise(0)})

    def write(self, files):
        for name, content in files.items():
            (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            (self.folder / name).write_bytes(content)

    def send(self, files=None):
        """The bytes that it takes to submit the folder with these changes. The stored package must be the folder's."""
        self.write(files or {})
        before = len(self.link.sent)
        job = self.client.submit("true", working_dir=self.folder)
        self.name = job.info().spec["runtime_env"]["working_dir"].removeprefix("gcs://")
        name, whole = working_dir_package(self.folder, []).build(2**30)
        with whole:
            assert (self.name, members(self.blob())) == (name, members(whole))
        return len(self.link.sent) - before

    def blob(self, kind="content"):
        with closing(database_of(self.gateway)) as db, db.maintenance(snapshot=True) as tx:
            key = packages.latest(tx, self.project, self.name).key
        return self.gateway.data_dir / "blobs/packages" / key / kind

    def patch(self, files, held=(), bases=(), name=None):
        """Of a package of `files`, holding the contents `held`."""
        manifest = "".join(json.dumps([path, False, digest(content)[:16]]) + "\n" for path, content in files.items())
        body = zip_of({"manifest": manifest} | {digest(content)[:16]: content for content in held})
        name = name or name_of_files((path, False, digest(content)) for path, content in files.items())
        answer = self.http.put(f"/v1/packages/{name}/patch", params={"base": bases}, content=body)
        assert self.http.head(f"/v1/packages/{name}").is_success == answer.is_success
        return answer


def members(file):
    with zipfile.ZipFile(file) as archive:
        return [(member.filename, member.external_attr, archive.read(member)) for member in archive.infolist()]


@pytest.fixture(scope="module")
def held(start_for_module):
    config = {"projects": {name: {} for name in _PROJECTS}, "limits": {"package_size": "1Mi", "unpacked_size": "4Mi"}}
    gateway = start_for_module(config, storage="local").hold_queues()
    gateway.unused_projects = iter(_PROJECTS)
    return gateway


@pytest.fixture
def new_user(held, tmp_path):
    users = []
    with FlakyLink(held) as flaky:

        def make():
            project = next(held.unused_projects)
            users.append(User(held, project, tmp_path / project, flaky))
            return users[-1]

        yield make
        for user in users:
            user.client.close()


@pytest.fixture
def user(new_user):
    """Whose folder has been sent once."""
    user = new_user()
    assert user.send() > LARGE
    return user


def test_only_new_content_is_sent(user):
    assert user.send({"main.py": b"two"}) < LITTLE
    (user.folder / "data/large.bin").rename(user.folder / "mové\nd.bin")
    (user.folder / "main.py").chmod(0o755)
    assert user.send({"copy.bin": noise(0), "empty": b""}) < LITTLE
    (user.folder / "copy.bin").unlink()
    assert LARGE < user.send({"new.bin": noise(1), "same.bin": noise(1)}) < LARGE + LITTLE


def test_a_patch_gives_the_very_bytes_of_a_whole_upload(user):
    (user.folder / "empty").mkdir()
    assert user.send({"é.py": b"two"}) < LITTLE
    with working_dir_package(user.folder, []).build(2**30)[1] as whole:
        whole.seek(0)
        assert user.blob().read_bytes() == whole.read()


def test_files_come_from_several_packages_whoever_zipped_them(user):
    as_rays_client_does = zip_of({"any/name": noise(1)}, zipfile.ZIP_STORED)
    user.http.put("/api/packages/gcs/_ray_pkg_0123456789abcdef.zip", content=as_rays_client_does).raise_for_status()
    assert user.send({"other.bin": noise(1)}) < LITTLE


def test_a_name_that_was_uploaded_again_is_not_taken_for_its_old_content(user):
    for seed in (1, 2):
        user.http.put("/v1/packages/code.zip", content=zip_of({"a": noise(seed)})).raise_for_status()
    found = user.http.post("/v1/package-searches", json={"files": [digest(noise(1))[:16]]}).json()
    assert found["bases"] == []


def test_one_project_learns_nothing_of_anothers_files(user, new_user):
    other, wanted = new_user(), [digest(noise(0))[:16]]
    assert user.http.post("/v1/package-searches", json={"files": wanted}).json() == {
        "bases": [user.name],
        "missing": [],
    }
    assert other.http.post("/v1/package-searches", json={"files": wanted}).json() == {"bases": [], "missing": wanted}
    real, made_up = (other.patch({"taken": noise(0)}, bases=[base]) for base in (user.name, "absent.zip"))
    assert real.status_code == 409 and real.text.replace(user.name, "absent.zip") == made_up.text
    assert other.send() > LARGE


@pytest.mark.parametrize(
    "harm",
    [
        lambda user: user.blob("index").unlink(),
        lambda user: user.blob("index").write_bytes(user.blob("index").read_bytes()[::-1] + b"?"),
        lambda user: user.blob("index").write_bytes(b"?" * 16 + user.blob("index").read_bytes()),
        lambda user: user.blob().unlink(),
        lambda user: user.blob().write_bytes(user.blob().read_bytes()[::-1]),
    ],
    ids=["stored without an index", "index spoilt", "index wrong", "content lost", "content spoilt"],
)
def test_a_base_that_is_of_no_use_costs_one_whole_upload(user, harm):
    harm(user)
    assert user.send({"main.py": b"two"}) > LARGE
    assert user.send({"main.py": b"three"}) < LITTLE


def test_a_file_that_changes_during_the_upload_is_never_sent_under_the_old_name(user, monkeypatch):
    patch = Files.patch

    def edit_first(*arguments):
        user.write({"main.py": b"six"})
        return patch(*arguments)

    monkeypatch.setattr(Files, "patch", edit_first)
    assert user.send({"main.py": b"two"}) > LARGE


def test_a_patch_whose_reply_is_lost_is_stored_once(user):
    before = len(blob_keys(user.gateway))
    user.link.lose_reply(b"PUT /v1/packages")
    assert user.send({"main.py": b"two"}) < LITTLE
    assert (user.link.cuts, len(blob_keys(user.gateway))) == (1, before + 2)


def test_a_folder_that_grows_past_the_limit_is_refused_with_its_largest_parts(user):
    with pytest.raises(TooLarge, match=r"limit of 1Mi.\nThe largest parts are more/ "):
        user.send({f"more/{number}": noise(0) for number in range(5)})


def test_a_patch_is_held_to_the_checks_of_a_whole_upload(user):
    def refusal(files, held=(), **options):
        answer = user.patch(files, held, [user.name], **options)
        return f"{answer.status_code} {answer.json()['detail']}"

    zeros = bytes(2**20)
    assert user.patch({"a": noise(0), "b": zeros}, [zeros], [user.name]).status_code == 204
    assert "400 the archive's path '../a' leaves" in refusal({"../a": noise(0)})
    assert "413 the package would be over the limit of 1Mi" in refusal(dict.fromkeys("abcdef", noise(0)))
    assert "413 the archive unpacks to more than the limit of 4Mi" in refusal(dict.fromkeys("abcde", zeros), [zeros])
    assert "413 the patch is" in refusal({"a": noise(1, 2**20)}, [noise(1, 2**20)])
    assert "409 neither the patch nor its bases hold" in refusal({"a": b"absent"})
    assert "409 the files do not give the package's name" in refusal({"a": noise(0)}, name="_ray_pkg_other.zip")


def test_a_malformed_patch_or_search_is_refused(user):
    def refusal(body, **params):
        answer = user.http.put("/v1/packages/any.zip/patch", content=body, params=params)
        assert answer.status_code in (400, 413)
        return answer.json()["detail"]

    line = json.dumps(["a", False, "0" * 16]) + "\n"
    assert "corrupt" in refusal(b"not a zip")
    assert "a member named 'manifest'" in refusal(zip_of({"other": ""}))
    for bad in (
        "{}",
        "\n",
        line.replace('"a"', '""'),
        line.replace('"a"', r'"a\u0000"'),
        line.replace('"a', '"' + "a" * 2**16),
    ):
        assert "line 2 of the manifest" in refusal(zip_of({"manifest": line + bad}))
    assert "limit of 100000 files" in refusal(zip_of({"manifest": line * 100_001}))
    assert "limit of 16Mi" in refusal(zip_of({"manifest": " " * (patches.MANIFEST_LIMIT + 1)}))
    assert "at most 4" in refusal(zip_of({"manifest": ""}), base=[user.name] * 5)
    for body, words in [
        (b"\xff", "Invalid JSON"),
        (b'{"files": ["a"]}', "files.0"),
        (bytes(2**21 + 1), "limit of 2Mi"),
    ]:
        assert words in user.http.post("/v1/package-searches", content=body).json()["detail"]


def test_a_lost_package_is_taken_again(user):
    blob = user.blob()
    for lose in (blob.unlink, lambda: blob.write_bytes(b"cut short")):
        lose()
        assert user.http.head(f"/v1/packages/{user.name}").status_code == 404
        assert user.http.get(f"/api/packages/gcs/{user.name}").status_code == 404
        assert user.send() > LARGE
        assert user.blob() == blob
    assert user.send() < LITTLE


def test_a_job_that_waits_for_a_lost_package_runs_once_it_is_back(start_gateway, stand_in, tmp_path):
    gateway = start_gateway(roomy(), prepare=stand_in.prepare, storage="local").hold_queues()
    client = gateway.client()
    (tmp_path / "text").write_text("kept\n")
    job = client.submit("cat text", working_dir=tmp_path)
    next(gateway.data_dir.glob("blobs/packages/*/content")).unlink()
    client.submit("true", working_dir=tmp_path)
    client.set_queue_mode("default", "open")
    assert (job.wait().state, log_of(job)) == ("succeeded", "kept\n")


def test_a_patched_package_outlives_its_base_and_a_restore(start_gateway, stand_in, tmp_path):
    gateway = start_gateway(roomy(), prepare=stand_in.prepare)
    (folder := tmp_path / "code").mkdir()
    (folder / "large.bin").write_bytes(noise(0))

    def run(gateway, text):
        sizes = []
        (folder / "text").write_text(text)
        job = gateway.client().submit("cat text", working_dir=folder, progress=lambda *sent: sizes.append(sent[2]))
        assert (job.wait().state, log_of(job)) == ("succeeded", text)
        return job, sum(sizes)

    first, _ = run(gateway, "one\n")
    second, sent = run(gateway, "two\n")
    assert sent < LITTLE
    first.delete()
    gateway.reconfigure(roomy({"retention": {"packages": "1ms"}}))
    until(lambda: sum(key.startswith("packages/") for key in blob_keys(gateway)) == 2)
    backup = back_up(gateway, tmp_path / "backup")
    gateway.kill()

    with restored(backup, tmp_path / "new", roomy(), prepare=stand_in.prepare) as new:
        new.client().set_queue_mode("default", "open")
        assert new.client().job(second.id).rerun().wait().state == "succeeded"
        assert run(new, "three\n")[1] < LITTLE
