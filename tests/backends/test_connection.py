"""What the gateway makes of a cluster, or of a proxy in front of one, that answers oddly."""

import asyncio
import contextlib

import pytest
from lightkube.config.client_adapter import BearerTokenFileAuth

from raygate.rayclient.connection import Connection
from raygate.rayclient.endpoint import Endpoint
from raygate.rayclient.errors import RayUnreachable

FIRST_CHUNK = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n2\r\n{}\r\n"


def answer(status, body="", headers=""):
    return f"HTTP/1.1 {status} X\r\nConnection: close\r\n{headers}Content-Length: {len(body)}\r\n\r\n{body}".encode()


def talk(call, *answers, hang=False, userinfo="", **endpoint):
    """What `call(connection)` returns or raises, and the requests' heads. An answer may be a function."""
    requests = []

    async def serve(reader, writer):
        with contextlib.closing(writer), contextlib.suppress(ConnectionError):
            requests.append((await reader.readuntil(b"\r\n\r\n")).decode())
            reply = answers[len(requests) - 1]
            writer.write(reply() if callable(reply) else reply)
            if hang:
                await reader.read()

    async def run():
        async with await asyncio.start_server(serve, "127.0.0.1", 0) as server:
            url = f"http://{userinfo}127.0.0.1:{server.sockets[0].getsockname()[1]}"
            connection = Connection(Endpoint(url=url, **endpoint))
            try:
                return await call(connection)
            except RayUnreachable as error:
                return error
            finally:
                await connection.close()

    return asyncio.run(run()), requests


async def get(connection):
    return (await connection.request("GET", "/api/version")).json(dict)


async def download(connection, silence=None):
    return b"".join([chunk async for chunk in connection.download("/log", {}, silence=silence)])


def test_a_rotated_kubernetes_token_is_read_again_after_a_401(tmp_path):
    (token_file := tmp_path / "token").write_text("old")

    def rotate():
        token_file.write_text("new")
        return answer(401)

    result, requests = talk(get, rotate, answer(200, '{"version": 4}'), auth=BearerTokenFileAuth(str(token_file)))

    assert result == {"version": 4}
    assert ["Bearer old" in requests[0], "Bearer new" in requests[1]] == [True, True]


def test_a_password_in_the_url_is_sent_as_basic_authentication():
    result, [request] = talk(get, answer(200, "{}"), userinfo="me:hush@")
    assert (result, "Authorization: Basic bWU6aHVzaA==" in request) == ({}, True)


@pytest.mark.parametrize("call", [get, download])
@pytest.mark.parametrize(
    ("reply", "words"),
    [
        (answer(403), "refuses the gateway's credentials"),
        (answer(503, '{"kind": "Status", "message": "no endpoints available"}'), "503: no endpoints available"),
        (answer(302, headers="Location: /sign-in\r\n"), "HTTP 302"),
        (answer(200, "more than is sent")[:-4], "broke off"),
        (FIRST_CHUNK, "broke off"),
        (b"SSH-2.0-OpenSSH\r\n", "was not HTTP"),
    ],
)
def test_an_unusable_answer_is_explained_without_credentials(call, reply, words):
    error, requests = talk(call, reply, userinfo="me:hush@", headers={"X-Key": "hush"})
    assert isinstance(error, RayUnreachable)
    assert (words in str(error), "hush" in str(error), len(requests)) == (True, False, 1)


@pytest.mark.parametrize("headers", [{"X-Key": "hush\r\nX-Other: 1"}, {"Authorization": "Bearer hush"}])
def test_settings_that_make_no_request_are_named_and_not_quoted(headers):
    error, _ = talk(get, answer(200, "{}"), userinfo="me:hush@", headers=headers)
    assert str(error) == "its url and headers make no valid request; check them in the configuration"


@pytest.mark.parametrize("call", [lambda it: it.request("GET", "/", seconds=0.1), lambda it: download(it, 0.1)])
def test_silence_ends_a_call(call):
    error, _ = talk(call, b"", hang=True)
    assert str(error) == "it does not answer in time"


def test_a_call_that_outlives_its_connection_finds_the_cluster_unreachable():
    async def late(connection):
        await connection.close()
        return await get(connection)

    error, requests = talk(late)
    assert (type(error), requests) == (RayUnreachable, [])


@pytest.mark.parametrize("waiting", [True, False])
def test_closing_ends_a_followed_log_so_that_it_can_go_on_elsewhere(waiting):
    async def follow(connection):
        chunks = connection.download("/log", {}, silence=None)
        await anext(chunks)
        more = asyncio.ensure_future(anext(chunks))
        if waiting:
            await asyncio.sleep(0)
        await connection.close()
        return await more

    error, _ = talk(follow, FIRST_CHUNK, hang=True)
    assert isinstance(error, RayUnreachable)
