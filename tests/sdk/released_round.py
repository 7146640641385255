"""A program written against the released SDK, which makes each of its calls. A test runs it with that SDK."""

import asyncio
from pathlib import Path

import pytest

from raygate import AsyncClient, Client
from raygate.sdk import errors


def jobs(client):
    assert client.forecast("true", cpus=1).starts_now
    client.set_secret("PASSWORD", "not a real password")
    job = client.submit("cat hello.txt; printenv PASSWORD", id="first", working_dir=".", secrets=["PASSWORD"])
    assert b"".join(job.logs(follow=True)) == b"hello\n***\n"
    assert (job.wait().state, job.result(), job.arguments()) == ("succeeded", None, {})
    assert [(attempt.number, attempt.log_size) for attempt in job.attempts()] == [(1, 10)]
    assert (job.events()[0].state, job.events()[-1].state) == ("queued", "succeeded")
    assert list(job.rerun("again").watch())[-1].state == "succeeded"
    client.job("again").delete()
    with pytest.raises(errors.NotFound):
        client.job("again").info()

    with pytest.raises(errors.JobFailed) as failure:
        client.submit("exit 3", id="failing").result()
    assert (failure.value.info.cause, failure.value.info.exit_code) == ("exit", 3)
    assert [info.id for info in client.jobs(state="failed")] == ["failing"]
    with pytest.raises(errors.Conflict):
        client.submit("true", id="first")
    with pytest.raises(errors.Invalid):
        client.submit("true", queue="missing")


def capacity(client):
    held = client.submit("echo up; hold")
    assert next(held.logs(follow=True)) == b"up\n"
    assert client.cluster(held.info().cluster).jobs == 1
    assert held.info().cluster in [cluster.name for cluster in client.clusters()]
    assert sum(queue.running for queue in client.queues()) == 1
    held.stop()
    assert held.wait().cause == "stopped"
    client.delete_cluster(held.info().cluster)
    assert client.set_queue_mode("later", "held").mode == "held"
    assert client.submit("true", queue="later").info().position == 1


def programs(client):
    client.push_program("greet", "cat hello.txt", working_dir=".", arguments_schema={"type": "object"})
    assert client.push_program("greet", from_job="first").version == 2
    assert [version.version for version in client.program_versions("greet")] == [2, 1]
    client.share_program("greet", "guest")
    assert client.program("greet").shared_with == ["guest"]
    with Client(project="guest") as guest:
        called = guest.run_program("default/greet@1", {"name": "world"})
        assert (called.wait().state, called.arguments()) == ("succeeded", {"name": "world"})
    client.unshare_program("greet", "guest")
    client.delete_program("greet")
    assert list(client.programs()) == []


def files(client):
    assert client.put_file("data/hello.txt", "hello.txt").size == 6
    assert [file.name for file in client.files("data/")] == ["data/hello.txt"]
    client.get_file("data/hello.txt", "copy.txt")
    assert b"".join(client.read_file("data/hello.txt")) == Path("copy.txt").read_bytes() == b"hello\n"
    client.delete_file("data/hello.txt")
    assert list(client.files()) == []


def apps(client):
    """In the held queue, since the stand-in has no Serve."""
    app = {"name": "shop", "import_path": "shop:app", "runtime_env": {"working_dir": "."}}
    client.deploy_apps({"applications": [app]}, hosting={"queue": "later"})
    assert [app.name for app in client.apps()] == ["shop"]
    assert client.app("shop").state == client.wait_for_apps(["shop"], timeout=0.1)[0].state == "deploying"
    client.delete_app("shop")


def access(client):
    token = client.create_token("ada", project="default", role="viewer")
    assert token.id in [each.id for each in client.tokens()]
    with Client(token=token.token) as viewer:
        assert (viewer.me().user, viewer.me().role) == ("ada", "viewer")
        with pytest.raises(errors.Forbidden):
            viewer.submit("true")
    client.revoke_token(token.id)
    assert [secret.name for secret in client.secrets()] == ["PASSWORD"]
    client.delete_secret("PASSWORD")
    assert next(client.audit()).target == "PASSWORD"
    assert client.sign_in_link().startswith(client.address)


async def awaited():
    async with AsyncClient() as client:
        job = await client.submit("echo awaited")
        assert [piece async for piece in job.logs(follow=True)] == [b"awaited\n"]
        assert (await job.wait()).state == "succeeded"


if __name__ == "__main__":
    with Client() as released:
        for part in (jobs, capacity, programs, files, apps, access):
            part(released)
    asyncio.run(awaited())
    print("done")
