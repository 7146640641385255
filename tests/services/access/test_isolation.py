"""What keeps projects apart."""

from tests.support.gateway import log_of
from tests.support.packages import zip_of
from tests.support.stand_in import roomy
from tests.support.waiting import until

PROJECTS = {"vision": {}, "speech": {}}


def test_two_projects_use_the_same_ids_and_names_without_meeting(start_gateway, stand_in):
    gateway = start_gateway(roomy({"projects": PROJECTS}), prepare=stand_in.prepare)
    tokens = {project: gateway.token_for("analyst", project) for project in PROJECTS}
    package = "_ray_pkg_0123456789abcdef.zip"
    for project, token in tokens.items():
        http = gateway.http(token)
        assert http.get(f"/api/packages/gcs/{package}").status_code == 404
        http.put(f"/api/packages/gcs/{package}", content=zip_of({"whose": f"{project}\n"})).raise_for_status()
    for token in tokens.values():
        body = {
            "entrypoint": "cat whose; hold",
            "submission_id": "train",
            "runtime_env": {"working_dir": f"gcs://{package}"},
        }
        gateway.http(token).post("/api/jobs/", json=body, headers={"Idempotency-Key": "same"}).raise_for_status()
    vision, speech = (gateway.client(token).job("train") for token in tokens.values())
    assert [next(job.logs(follow=True)) for job in (vision, speech)] == [b"vision\n", b"speech\n"]
    assert vision.info().cluster != speech.info().cluster

    vision.stop()
    vision.wait()
    vision.delete()

    assert speech.info().state == "running"
    stand_in.release()
    assert (speech.wait().state, log_of(speech)) == ("succeeded", "speech\n")


def test_while_a_run_as_user_does_not_exist_its_projects_jobs_wait_and_say_so(start_gateway):
    job = start_gateway({"projects": {"default": {"run_as": "no-such-user"}}}).client().submit("true")
    until(lambda: (info := job.info()).state == "queued" and "user 'no-such-user' does not exist" in info.reason)
