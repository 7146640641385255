"""Tokens, roles, and the audit trail."""

import httpx2
import pytest
from websockets.exceptions import ConnectionClosedError
from websockets.sync.client import connect

from raygate.sdk.errors import Forbidden, Invalid, NotFound, Unauthenticated
from tests.support.waiting import PATIENCE, until


@pytest.fixture(scope="module")
def gateway(start_for_module):
    return start_for_module({"projects": {"vision": {}, "speech": {}}}, storage="local").hold_queues()


def test_the_first_start_writes_an_operators_token_that_only_its_owner_can_read(gateway):
    me = gateway.client().me()
    assert (me.project, me.role) == ("default", "operator")
    for name in ("admin-token", "secret-key", "raygate.db"):
        assert (gateway.data_dir / name).stat().st_mode & 0o777 == 0o600


def test_a_token_is_shown_once_and_stored_only_as_a_hash(gateway):
    token = gateway.token_for("analyst", "vision")
    assert gateway.client(token).me().user == "analyst"
    assert {listed.token for listed in gateway.client().tokens(all_projects=True)} == {None}
    for path in filter(lambda path: path.is_file(), gateway.folder.rglob("*")):
        assert token.encode() not in path.read_bytes(), path


@pytest.mark.parametrize(("ending", "words"), [("revoked", "was revoked"), ("expired", "has expired")])
def test_a_token_that_ends_is_refused_and_its_open_streams_are_cut(gateway, ending, words):
    operator = gateway.client()
    job = operator.submit("true")
    made = operator.create_token("leaver", expires_in="3s" if ending == "expired" else None)
    headers, http = {"Authorization": f"Bearer {made.token}"}, gateway.http(made.token)
    tail_url = f"ws://127.0.0.1:{gateway.port}/api/jobs/{job.id}/logs/tail"

    with connect(tail_url, additional_headers=headers, proxy=None) as tail:
        with http.stream("GET", f"/v1/jobs/{job.id}/follow") as events:
            assert events.status_code == 200
            if ending == "revoked":
                operator.revoke_token(made.id)
                assert http.get("/v1/me").status_code == 401
            with pytest.raises(httpx2.RemoteProtocolError):
                events.read()
        with pytest.raises(ConnectionClosedError):
            tail.recv(PATIENCE)

    with pytest.raises(Unauthenticated, match=words):
        gateway.client(made.token).me()
    assert job.info().state == "queued"


def test_a_revoked_first_token_stays_revoked_after_a_restart(start_held):
    gateway = start_held()
    [first] = gateway.client().tokens()
    successor = gateway.token_for("successor", role="operator")
    gateway.client(successor).revoke_token(first.id)
    gateway.stop()
    gateway.start()
    assert gateway.http().get("/v1/me").status_code == 401
    assert gateway.client(successor).me().role == "operator"


def test_an_admin_governs_only_their_own_project(gateway):
    admin = gateway.client(gateway.token_for("lead", "vision", "admin"))
    assert admin.create_token("deputy", role="admin").project == "vision"
    for wish in ({"role": "operator"}, {"project": "speech"}):
        with pytest.raises(Forbidden, match="operator"):
            admin.create_token("deputy", **wish)
    with pytest.raises(NotFound):
        admin.revoke_token(gateway.client().create_token("other", project="speech").id)
    with pytest.raises(Forbidden):
        admin.revoke_token(gateway.client().create_token("root", project="vision", role="operator").id)
    assert {token.project for token in admin.tokens()} == {"vision"}


@pytest.mark.parametrize(
    ("wish", "words"),
    [
        ({"user": "a", "project": "vison"}, "did you mean 'vision'"),
        ({"user": "two words"}, "user"),
        ({"user": "line\n"}, "user"),
        ({"user": "a", "role": "owner"}, "'viewer', 'member', 'admin' or 'operator'"),
        ({"user": "a", "expires_in": "soon"}, "not a duration"),
    ],
)
def test_a_wrong_wish_for_a_token(gateway, wish, words):
    with pytest.raises(Invalid, match=words):
        gateway.client().create_token(**wish)


def test_a_job_is_its_submitters_and_the_admins_to_stop_or_remove(gateway):
    author, peer, admin = (
        gateway.client(gateway.token_for(user, "vision", role))
        for user, role in [("author", "member"), ("peer", "member"), ("lead", "admin")]
    )
    job_id = author.submit("true").id
    assert peer.job(job_id).info().user == "author"
    for act in (peer.job(job_id).stop, peer.job(job_id).delete):
        with pytest.raises(Forbidden, match="another user's job"):
            act()
    assert admin.job(job_id).stop().reason == "stopped by lead"
    author.job(job_id).delete()


def test_only_its_submitter_sees_or_reuses_a_jobs_variables(gateway):
    author = gateway.client(gateway.token_for("author", "speech"))
    job = author.submit("true", env={"PASSWORD": "mine alone"})
    assert job.info().spec["runtime_env"]["env_vars"] == {"PASSWORD": "mine alone"}
    assert job.rerun().info().spec == job.info().spec
    for other in (gateway.client(gateway.token_for("lead", "speech", "admin")), gateway.client(project="speech")):
        assert other.job(job.id).info().spec["runtime_env"]["env_vars"] == {"PASSWORD": "<redacted>"}
        assert "mine alone" not in repr(list(other.jobs()))
        with pytest.raises(Forbidden, match="only author may use"):
            other.job(job.id).rerun()


def test_the_audit_trail_says_who_changed_what(start_held):
    gateway = start_held({"projects": {"vision": {}}})
    made = gateway.client().create_token("analyst", project="vision")
    analyst = gateway.client(made.token)
    analyst.set_secret("KEY", "not for the trail")
    job = analyst.submit("true", id="first")
    job.stop()
    job.delete()
    analyst.delete_secret("KEY")
    gateway.client().revoke_token(made.id)

    trail = [(entry.user, entry.action, entry.target.split()[0]) for entry in gateway.client(project="vision").audit()]

    assert trail[::-1] == [
        ("admin", "token.create", made.id),
        ("analyst", "secret.set", "KEY"),
        ("analyst", "job.submit", "first"),
        ("analyst", "job.stop", "first"),
        ("analyst", "job.remove", "first"),
        ("analyst", "secret.remove", "KEY"),
        ("admin", "token.revoke", made.id),
    ]
    assert [entry.action for entry in gateway.client().audit()] == ["queue.held"]
    assert len(list(gateway.client().audit(all_projects=True))) == 8


def test_a_token_that_asks_too_often_is_slowed_and_no_other(start_gateway):
    gateway = start_gateway({"limits": {"requests_per_second": 1}})
    eager = gateway.http(gateway.token_for("eager"))
    refusal = until(lambda: [answer for answer in [eager.get("/api/jobs/")] if answer.status_code != 200])[0]
    assert (refusal.status_code, refusal.headers["Retry-After"]) == (429, "1")
    assert gateway.http().get("/v1/me").status_code == 200
