"""The pages behind a proxy that ends TLS, under a path prefix, with each request going to the next of two replicas."""

import asyncio
import contextlib
import html
import itertools
import re
import ssl

import httpx2

from tests.support.certificates import make_certificates
from tests.support.stand_in import roomy
from tests.support.waiting import PATIENCE

PREFIX = "/ml/gate"


@contextlib.asynccontextmanager
async def balancer(ports, certificate, key):
    context, turns = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH), itertools.cycle(ports)
    context.load_cert_chain(certificate, key)

    async def copy(reader, writer):
        with contextlib.suppress(OSError), contextlib.closing(writer):
            while data := await reader.read(2**16):
                writer.write(data)

    async def link(from_client, to_client):
        from_replica, to_replica = await asyncio.open_connection("127.0.0.1", next(turns))
        await asyncio.gather(copy(from_client, to_replica), copy(from_replica, to_client))

    async with await asyncio.start_server(link, "127.0.0.1", 0, ssl=context) as server:
        yield f"https://127.0.0.1:{server.sockets[0].getsockname()[1]}"


def test_a_session_its_links_and_its_forms_work_on_either_replica(start_gateway, start_replica, stand_in, tmp_path):
    first = start_gateway(roomy({"server": {"path_prefix": PREFIX}}), storage="production", prepare=stand_in.prepare)
    ports, client = [first.port, start_replica(first).port], first.client()
    client.submit("echo hello", id="done").wait()
    first.http().put("/v1/files/out.txt", content="out").raise_for_status()
    ca, certificate, key = make_certificates(tmp_path)

    async def browse():
        async with balancer(ports, certificate, key) as origin:
            options = {"verify": ssl.create_default_context(cafile=ca), "timeout": PATIENCE, "trust_env": False}
            headers = {"Origin": origin, "Connection": "close"}
            async with httpx2.AsyncClient(base_url=origin + PREFIX, headers=headers, **options) as browser:
                signed_in = await browser.post("/sign-in", data={"token": first.token})
                assert "Secure" in signed_in.headers["set-cookie"]
                pages = [(await browser.get(path)).text for path in ("/jobs/done", "/files", "/tokens")]
                for path in {html.unescape(link) for link in re.findall(r'(?:href|src)="(/[^"#]*)', "".join(pages))}:
                    assert path.startswith(PREFIX)
                    assert (await browser.get(origin + path)).status_code == 200, path

                form = {"request_key": re.search(r'name="request_key" value="([^"]+)"', pages[0])[1]}
                reruns = await asyncio.gather(*(browser.post("/jobs/done/rerun", data=form) for _ in range(4)))
                assert len({answer.headers["location"] for answer in reruns}) == 1
                made = await asyncio.gather(*(browser.post("/tokens", data=form | {"user": "ada"}) for _ in range(4)))
                assert sum('id="made"' in answer.text for answer in made) == 1

    asyncio.run(browse())
    assert len(list(client.jobs())) == 2
