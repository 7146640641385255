"""Settings that would undo the confinement are refused, and only an operator's own jobs go without it."""

import sys
from contextlib import closing
from functools import partial
from pathlib import Path

import pytest
import yaml

from raygate.domain.errors import Invalid
from raygate.server.settings import read_config
from raygate.store.capacity import clusters
from tests.support.gateway import reaches
from tests.support.stand_in import roomy
from tests.support.storage import database_of
from tests.support.waiting import until


@pytest.fixture
def read(tmp_path, monkeypatch):
    for name in ("home", "etc", "lib/data", "bin"):
        (tmp_path / name).mkdir(parents=True)
    (tmp_path / "link").symlink_to(tmp_path / "lib")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("PATH", str(tmp_path / "bin"), prepend=":")

    def read(local, **storage):
        def placed(path):
            return str(tmp_path / path)

        config = {
            "server": {"key_file": placed("keys/key")},
            "backends": {"local": {"type": "local"} | {key: [placed(path)] for key, path in local.items()}},
            "projects": {project: {"storage": placed(path)} for project, path in storage.items()},
        }
        (file := tmp_path / "etc/gateway.yaml").write_text(yaml.safe_dump(config))
        return read_config(file, tmp_path / "lib/data")

    return read


@pytest.mark.parametrize("key", ["readable", "writable"])
@pytest.mark.parametrize(
    "path", ["/", "lib", "lib/data", "lib/data/blobs", "link", "home/../lib", "etc", "keys/key", "home", "/tmp", "/run"]
)
def test_a_path_that_would_open_the_gateways_files_is_refused(read, key, path):
    with pytest.raises(Invalid, match=rf"gateway.yaml: backends.local.{key}: .* would open"):
        read({key: path})


@pytest.mark.parametrize("path", [sys.prefix, "bin", "/etc/cron.d"])
def test_what_the_gateway_runs_may_be_read_and_not_written(read, path):
    read({"readable": path})
    with pytest.raises(Invalid, match="would let jobs change"):
        read({"writable": path})


@pytest.mark.parametrize(
    ("local", "storage", "words"),
    [
        ({"writable": "shared"}, {"a": "shared/a"}, "would open the storage of project a"),
        ({"readable": "shared/a/run"}, {"a": "shared/a"}, "would open the storage of project a"),
        ({}, {"a": "shared", "b": "shared"}, "as in `storage: .*/shared/a`"),
        ({}, {"a": "shared", "b": "shared/b"}, "could read those of project b"),
        ({}, {"a": "lib"}, "projects.a.storage: .* would open the gateway's own"),
    ],
)
def test_a_projects_storage_stays_its_own(read, local, storage, words):
    with pytest.raises(Invalid, match=words):
        read(local, **storage)


def test_folders_beside_them_are_taken(read):
    config = read({"readable": "home/datasets", "writable": "shared/scratch"}, a="shared/a", b="shared/b")
    assert Path(config.backends["local"].writable[0]).name == "scratch"


def test_a_server_says_that_a_back_end_does_not_confine(start_gateway):
    assert "has `confine: false`" in start_gateway({"backends": {"here": {"type": "local", "confine": False}}}).log
    assert "confine" not in start_gateway().log


def is_confined(gateway, job):
    name = reaches(job, "running").cluster
    with closing(database_of(gateway)) as db, db.maintenance() as tx:
        return bool(clusters.get(tx, name).spec.confinement)


@pytest.mark.parametrize("embedded", [True, False])
def test_only_an_operators_own_jobs_on_the_embedded_gateway_are_not_confined(start_gateway, stand_in, embedded):
    gateway = start_gateway(roomy({}), prepare=stand_in.prepare, env={"RAYGATE_EMBEDDED": "1"} if embedded else {})
    operator, member, confined = (
        gateway.client(),
        gateway.client(gateway.token_for("ada")),
        partial(is_confined, gateway),
    )
    own, theirs = operator.submit("hold"), member.submit("hold")
    operator.push_program("own", "hold")
    member.push_program("theirs", "hold")

    assert [confined(job) for job in (own, own.rerun(), operator.run_program("own"))] == [not embedded] * 3
    again = operator.job(theirs.id).rerun()
    assert all(map(confined, (theirs, again, again.rerun(), operator.run_program("theirs"), member.run_program("own"))))
    assert confined(gateway.client(gateway.token_for("admin")).submit("hold"))


def test_the_embedded_gateways_apps_move_to_a_confined_cluster_before_a_member_deploys_to_it(start_gateway, stand_in):
    gateway = start_gateway(roomy({}), prepare=stand_in.prepare, env={"RAYGATE_EMBEDDED": "1"})
    apps = {"applications": [{"import_path": "a:app"}]}

    def hosting_cluster(client):
        job = client.job(client.deploy_apps(apps)[0].job)
        name = until(lambda: job.info().cluster)
        with closing(database_of(gateway)) as db, db.maintenance() as tx:
            return clusters.get(tx, name).spec

    assert not hosting_cluster(gateway.client()).confinement
    apps["applications"][0]["import_path"] = "b:app"
    assert hosting_cluster(gateway.client(gateway.token_for("ada"))).confinement
