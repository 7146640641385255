"""Both clients against a real gateway, on which no job needs to start."""

import asyncio
import io
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
from opentelemetry import trace

from raygate import AsyncClient, Client, RaygateError
from raygate.sdk import errors
from tests.support.flaky_link import FlakyLink

TRACEPARENT = f"00-{'ab' * 16}-{'cd' * 8}-01"


@pytest.fixture(scope="module")
def held(start_for_module):
    return start_for_module().hold_queues()


@pytest.fixture
def link(held):
    with FlakyLink(held) as link:
        yield link


@pytest.fixture
def client(held, link):
    with Client(link.url, held.token) as client:
        yield client


def test_a_lost_reply_never_makes_a_second_job_or_version(client, link):
    link.lose_reply(b"POST /v1/jobs", times=2)
    job = client.submit("echo once")
    link.lose_reply(b"POST /v1/jobs")
    again = job.rerun()
    link.lose_reply(b"POST /v1/programs")
    assert client.push_program("once", "echo once").version == 1
    link.lose_reply(b"POST /v1/programs")
    run = client.run_program("once")
    assert link.cuts == 5
    assert [info.id for info in client.jobs(search="echo once")] == [run.id, again.id, job.id]


def test_a_repeated_submit_does_not_clash_with_its_own_id(client, link):
    link.lose_reply(b"POST /v1/jobs")
    assert client.submit("true", id="named").id == "named"
    with pytest.raises(errors.Conflict):
        client.submit("true", id="named")


def test_a_lost_reply_to_a_delete_is_not_an_error(client, link):
    client.set_secret("GONE", "a-value")
    link.lose_reply(b"DELETE")
    client.delete_secret("GONE")
    assert link.cuts == 1 and client.secrets() == []


def test_what_is_unsafe_to_repeat_is_not_repeated(client, link):
    link.lose_reply(b"POST /v1/tokens")
    with pytest.raises(errors.Unreachable):
        client.create_token("only-once")
    assert link.sent.count(b"POST /v1/tokens") == 1


def test_a_wait_outlasts_a_restart_of_the_gateway(held):
    job = held.client().submit("true")
    updates = job.watch(log=False)
    assert next(updates).state == "queued"
    with ThreadPoolExecutor() as threads:
        held.kill()
        rest = threads.submit(list, updates)
        held.start()
        job.stop()
        assert rest.result()[-1].state == "stopped"


def test_pages_are_fetched_only_when_wanted(client, link):
    with ThreadPoolExecutor(8) as threads:
        ids = set(threads.map(lambda _: client.submit("echo paged").id, range(201)))
    jobs = client.jobs(search="paged")
    first = next(jobs)
    assert link.sent.count(b"GET /v1/jobs?") == 1
    assert {first.id, *(info.id for info in jobs)} == ids
    assert link.sent.count(b"GET /v1/jobs?") == 2


def test_each_failure_has_its_kind(client, held):
    job = client.submit("true")
    for kind, attempt in {
        errors.Invalid: lambda: client.submit("true", arguments={"a": {1, 2}}),
        errors.NotFound: lambda: client.job("missing").result(),
        errors.Conflict: job.delete,
        errors.Unauthenticated: held.client("wrong").me,
        errors.Forbidden: held.client(held.token_for("reader", role="viewer")).job(job.id).stop,
        errors.DeadlineExceeded: lambda: job.result(timeout=0.01),
    }.items():
        with pytest.raises(kind) as caught:
            attempt()
        assert isinstance(caught.value, RaygateError)
    job.stop()
    with pytest.raises(errors.JobFailed, match=f"job {job.id} stopped") as caught:
        job.result()
    assert pickle.loads(pickle.dumps(caught.value)).info.state == "stopped"


def test_submit_leaves_its_arguments_as_they_were(client, tmp_path):
    environment = {"working_dir": tmp_path, "env_vars": {"A": "1"}, "excludes": ["data"]}
    (tmp_path / "main.py").touch()
    job = client.submit(["echo", "two words", 3], runtime_env=environment, env={"B": "2"})
    assert environment == {"working_dir": tmp_path, "env_vars": {"A": "1"}, "excludes": ["data"]}
    assert job.info().command == "echo 'two words' 3"
    assert job.info().spec["runtime_env"]["env_vars"] == {"A": "1", "B": "2"}


def test_a_notebook_shows_a_summary_in_which_text_stays_text(client, link, held):
    job = client.submit("echo '<script>'", id="<b>")
    requests = len(link.sent)
    summary = job._repr_html_()
    assert "&lt;script&gt;" in summary and "&lt;b&gt;" in summary and "queued" in summary and "<b>" not in summary
    assert len(link.sent) == requests
    assert held.token not in repr(client) + repr(job)


def test_a_submit_carries_the_callers_trace(client, link, monkeypatch):
    monkeypatch.setenv("TRACEPARENT", "not\na header")
    client.submit("true")
    monkeypatch.setenv("TRACEPARENT", TRACEPARENT)
    client.submit("true")
    with trace.use_span(trace.NonRecordingSpan(trace.SpanContext(1, 2, is_remote=False))):
        client.submit("true")
    sent = [line for line in link.sent.decode().splitlines() if line.startswith("traceparent")]
    assert sent == [f"traceparent: {TRACEPARENT}", f"traceparent: 00-{1:032x}-{2:016x}-00"]


def test_the_async_client_does_the_same_without_holding_up_its_loop(held, link, tmp_path):
    (tmp_path / "main.py").touch()

    async def use():
        async with AsyncClient(link.url, held.token) as client:
            await client.put_file("input.txt", io.BytesIO(b"input"))
            await client.get_file("input.txt", tmp_path / "input.txt")
            assert [chunk async for chunk in client.read_file("input.txt")] == [(tmp_path / "input.txt").read_bytes()]
            await client.push_program("awaited", "main:run", working_dir=tmp_path)
            link.lose_reply(b"POST /v1/programs")
            jobs = await asyncio.gather(*(client.run_program("awaited", {"n": n}) for n in range(3)))
            assert [await job.arguments() for job in jobs] == [{"n": 0}, {"n": 1}, {"n": 2}]
            assert len([info async for info in client.jobs(search="main:run")]) == 3
            with pytest.raises(TimeoutError):
                async with asyncio.timeout(0.05):
                    await jobs[0].wait()
            waits = [asyncio.create_task(job.wait()) for job in jobs]
            for job in jobs:
                await job.stop()
            return [info.state for info in await asyncio.gather(*waits)]

    assert asyncio.run(use()) == ["stopped"] * 3


def test_rays_client_finds_the_saved_login(start_held, tmp_path, monkeypatch):
    from ray.job_submission import JobSubmissionClient

    from tests.support.terminal import Terminal

    queues = {name: {"quota": {"default": {"cpu": 1}}} for name in ("first", "second")}
    gateway = start_held({"queues": queues, "projects": {"default": {"queues": list(queues)}}})
    user = Terminal(tmp_path)
    user(f"login {gateway.url}", stdin=gateway.token)
    monkeypatch.setenv("RAYGATE_HOME", str(user.home))
    for address, queue in (("raygate://.", "first"), ("raygate://second", "second")):
        job_id = JobSubmissionClient(address).submit_job(entrypoint="true")
        assert gateway.client().job(job_id).info().queue == queue
