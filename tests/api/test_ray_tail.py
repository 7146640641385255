"""Where the messages of Ray's tail route end."""

import asyncio

import pytest
from hypothesis import given
from hypothesis import strategies as st
from ray.job_submission import JobSubmissionClient

from raygate.api.ray import tail as ray_tail
from tests.support.stand_in import roomy

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "asyncio"


async def nothing_more():
    return False


async def messages_of(*chunks):
    async def source():
        for chunk in chunks:
            yield chunk

    return [message async for message in ray_tail.messages(source(), nothing_more)]


@given(st.lists(st.lists(st.sampled_from([b"a", b"\n", b"\r", b"\xc3", b"\xa9"])).map(b"".join)))
def test_however_a_log_is_cut_all_of_it_arrives_and_only_its_end_is_not_a_line_end(chunks):
    messages = asyncio.run(messages_of(*chunks))
    assert "".join(messages) == b"".join(chunks).decode(errors="replace")
    assert all(messages)
    assert all(message.endswith(("\n", "\r")) for message in messages[:-1])


async def test_a_line_waits_for_its_end_and_holds_back_no_earlier_one():
    assert await messages_of(b"one\ntw", b"o", b"\n10%\r20", b"%") == ["one\n", "two\n10%\r", "20%"]


async def test_an_unfinished_line_waits_while_more_is_stored_and_then_arrives(monkeypatch):
    monkeypatch.setattr(ray_tail, "LINE_TIMEOUT", 0.01)
    chunks, answers = asyncio.Queue(), [True, True, False]

    async def source():
        while True:
            yield await chunks.get()

    async def more_is_stored():
        if len(answers) == 2:
            chunks.put_nowait(b"word: ")
        return answers.pop(0)

    chunks.put_nowait(b"pass")
    messages = ray_tail.messages(source(), more_is_stored)
    assert await anext(messages) == "password: "
    chunks.put_nowait(b"ok\n")
    assert await anext(messages) == "ok\n"
    await messages.aclose()


@pytest.fixture
def rays(start_gateway, stand_in):
    gateway = start_gateway(roomy(), prepare=stand_in.prepare)
    return JobSubmissionClient(gateway.url, headers={"Authorization": f"Bearer {gateway.token}"})


async def test_rays_client_gets_whole_lines_up_to_the_longest_message_that_it_takes(rays, tmp_path):
    events = "".join(f"{number:099}\n" for number in range(3000)) + "x" * 200_000 + "\n"
    longest = "y" * (ray_tail.LONGEST_MESSAGE - 1) + "\n"
    too_long = "é" * 2**21 + "\n"
    (tmp_path / "log").write_text(events + longest + too_long)
    job = rays.submit_job(entrypoint="cat log", runtime_env={"working_dir": str(tmp_path)})

    *first, whole, cut, rest = [message async for message in rays.tail_job_logs(job)]

    assert "".join(first) == events
    assert all(message.endswith("\n") for message in first)
    assert [whole, cut, rest] == [longest, too_long[:-2], "é\n"]


async def test_rays_client_gets_an_unfinished_line_while_the_job_runs(rays, stand_in):
    job = rays.submit_job(entrypoint=f"hex {b'working...'.hex()}; hold; echo done")
    tail = rays.tail_job_logs(job)
    assert await anext(tail) == "working..."
    stand_in.release()
    assert [message async for message in tail] == ["done\n"]
