"""An app that shows what it was sent."""

import asyncio
import hashlib
import os
from pathlib import Path

from fastapi import FastAPI, Request, Response, WebSocket
from fastapi.responses import StreamingResponse
from ray import serve

api = FastAPI()


@serve.deployment(ray_actor_options={"num_cpus": 0.25}, graceful_shutdown_wait_loop_s=0.1)
@serve.ingress(api)
class Shop:
    def __init__(self):
        self.heard = asyncio.Event()

    @api.get("/")
    def about(self, request: Request, response: Response):
        response.set_cookie("planted", "1")
        return {
            "pid": os.getpid(),
            "headers": dict(request.headers),
            "query": request.url.query,
            "secret": os.environ.get("SHOP_KEY"),
            "greeting": Path("greeting.txt").read_text().strip(),
        }

    @api.post("/digest")
    async def digest(self, request: Request):
        return hashlib.sha256(await request.body()).hexdigest()

    @api.get("/drip")
    def drip(self):
        async def lines():
            yield "first\n"
            await self.heard.wait()
            yield "second\n"

        return StreamingResponse(lines())

    @api.post("/heard")
    async def hear(self):
        self.heard.set()

    @api.websocket("/echo")
    async def echo(self, socket: WebSocket):
        await socket.accept()
        await socket.send_text((await socket.receive_text()).upper())
        await socket.send_bytes((await socket.receive_bytes())[::-1])
        await socket.close(4001, "enough")


app = Shop.bind()
