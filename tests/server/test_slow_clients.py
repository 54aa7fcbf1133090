"""Slow and idle clients cannot keep others out. Real sockets, shortened limits and no model."""

import asyncio
import socket
from contextlib import asynccontextmanager, suppress
from functools import partial

import pytest
import uvicorn
from starlette.applications import Starlette
from starlette.requests import ClientDisconnect
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route
from uvicorn.server import ServerState

from server.http import connections
from server.http.connections import Connection, ConnectionLimiter

PLACES = 8
NEVER = 600  # seconds, for the limits that a test is not about
HEALTH = b"GET /health HTTP/1.1\r\n\r\n"


async def health(request):
    return Response("ok")


async def upload(request):
    with suppress(ClientDisconnect):
        await request.body()
    return Response("ok")


async def large(request):
    async def pieces():
        while True:
            yield bytes(2**16)
            await asyncio.sleep(0)

    return StreamingResponse(pieces())


async def slow(request):
    await asyncio.sleep(0.6)
    return Response("ok")


@asynccontextmanager
async def listening(keep_alive_seconds=NEVER):
    """Yield a function that connects and sends some bytes, and may then trickle more for ever."""
    routes = [
        Route(f"/{f.__name__}", f, methods=["GET", "POST"]) for f in (health, upload, large, slow)
    ]
    config = uvicorn.Config(
        Starlette(routes=routes), log_config=None, ws="none", timeout_keep_alive=keep_alive_seconds
    )
    gate = ConnectionLimiter(PLACES, NEVER)
    protocol = partial(Connection, gate, config=config, server_state=ServerState(), app_state={})
    writers = []

    async def trickle(writer, data):
        while not writer.is_closing():
            await asyncio.sleep(0.03)
            writer.write(data)

    async def connect(first, repeated=b""):
        reader, writer = await asyncio.open_connection(*listener.getsockname())
        writers.append(writer)
        writer.write(first)
        if repeated:
            tasks.append(asyncio.create_task(trickle(writer, repeated)))
        return reader, writer

    with socket.create_server(("127.0.0.1", 0), backlog=128) as listener:
        tasks = [asyncio.create_task(gate.admit(listener, protocol))]
        try:
            async with asyncio.timeout(30):
                yield connect
        finally:
            for task in tasks:
                task.cancel()
            for writer in writers:
                writer.transport.abort()
            gate.drop_all()
            await asyncio.sleep(0)


async def wait_until_closed(reader):
    with suppress(ConnectionError):
        await reader.read()


SLOW_CLIENTS = {
    "silent": (b"", b""),
    "blank lines": (b"", b"\n"),
    "headers": (b"GET /health HTTP/1.1\r\nA: ", b"a"),
    "body": (b"POST /upload HTTP/1.1\r\nContent-Length: 99999\r\n\r\n", b"a"),
    "chunks": (b"POST /upload HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n", b"1\r\na\r\n"),
    "unwanted body": (b"POST /health HTTP/1.1\r\nContent-Length: 999999999\r\n\r\n", bytes(999)),
    "reader": (b"GET /large HTTP/1.1\r\n\r\n", b""),
}


@pytest.mark.parametrize("kind", SLOW_CLIENTS)
def test_health_answers_behind_more_slow_clients_than_places(monkeypatch, kind):
    monkeypatch.setattr(connections, "HEADER_SECONDS", NEVER)
    monkeypatch.setattr(connections, "IDLE_SECONDS", 0.2)
    monkeypatch.setattr(connections, "MIN_IDLE_SECONDS", 0.2)
    monkeypatch.setattr(connections, "MAX_HEADER_BYTES", 2**20)

    async def scenario():
        async with listening() as connect:
            for _ in range(PLACES + 2):
                await connect(*SLOW_CLIENTS[kind])
            reader, _ = await connect(HEALTH)
            return await reader.readline()

    assert asyncio.run(scenario()) == b"HTTP/1.1 200 OK\r\n"


def test_headers_have_a_deadline_on_a_new_and_on_a_reused_connection(monkeypatch):
    monkeypatch.setattr(connections, "HEADER_SECONDS", 0.3)

    async def scenario():
        async with listening() as connect:
            silent, _ = await connect(b"")
            trickling, _ = await connect(*SLOW_CLIENTS["headers"])
            reused, writer = await connect(HEALTH)
            await reused.readuntil(b"\r\n\r\nok")
            writer.write(b"GET /hea")
            assert await silent.read() == b""
            assert b"408" in await reused.readline()
            await wait_until_closed(trickling)

    asyncio.run(scenario())


def test_the_deadline_spares_slow_answers_slow_bodies_and_kept_connections(monkeypatch):
    monkeypatch.setattr(connections, "HEADER_SECONDS", 0.3)

    async def scenario():
        async with listening() as connect:
            kept, writer = await connect(HEALTH)
            await kept.readuntil(b"\r\n\r\nok")
            uploading, _ = await connect(
                b"POST /upload HTTP/1.1\r\nContent-Length: 20\r\n\r\n", b"a"
            )
            waiting, _ = await connect(b"GET /slow HTTP/1.1\r\n\r\n")
            assert b"200" in await waiting.readline()
            assert b"200" in await uploading.readline()
            writer.write(HEALTH)
            assert b"200" in await kept.readline()

    asyncio.run(scenario())


@pytest.mark.parametrize(
    "client", [(HEALTH, b"\n"), SLOW_CLIENTS["unwanted body"]], ids=["blank", "body"]
)
def test_stray_bytes_do_not_keep_an_answered_connection_open(client):
    async def scenario():
        async with listening(keep_alive_seconds=0.2) as connect:
            reader, _ = await connect(*client)
            await wait_until_closed(reader)

    asyncio.run(scenario())


def test_steady_uploads_keep_their_places_in_a_crowd(monkeypatch):
    monkeypatch.setattr(connections, "IDLE_SECONDS", 1)
    piece = bytes(8192)
    head = b"POST /upload HTTP/1.1\r\nContent-Length: %d\r\n\r\n" % (50 * len(piece))

    async def scenario():
        async with listening() as connect:
            clients = [await connect(head) for _ in range(PLACES)]
            clients.append(await connect(HEALTH))
            for _ in range(50):
                await asyncio.sleep(0.03)
                for _, writer in clients[:PLACES]:
                    writer.write(piece)
            return {await reader.readline() for reader, _ in clients}

    assert asyncio.run(scenario()) == {b"HTTP/1.1 200 OK\r\n"}
