"""A file server and a proxy that answer 30 ms late, in a process of their own, on loopback.

They share the cores with what is measured, so they are bare asyncio protocols. Every request pays
the delay once. Connecting is free, and bandwidth has no limit.
"""

import asyncio
import contextlib
import multiprocessing
import os
import re
import socket
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

DELAY = 0.030
RANGE = re.compile(rb"\r\nrange: bytes=(\d+)-(\d*)", re.IGNORECASE)


class Delayed(asyncio.Protocol):
    """Splits a connection into requests, which have no bodies, and answers each one late."""

    def __init__(self, target: Any, requests: Any) -> None:
        self.target, self.requests, self.unread = target, requests, b""

    def connection_made(self, transport: Any) -> None:
        self.client = transport

    def data_received(self, data: bytes) -> None:
        *heads, self.unread = (self.unread + data).split(b"\r\n\r\n")
        for head in heads:
            self.requests.value += 1
            asyncio.get_running_loop().call_later(DELAY, self.answer, head)

    def answer(self, head: bytes) -> None:
        raise NotImplementedError


class Files(Delayed):
    """Serves the folder `target`."""

    def answer(self, head: bytes) -> None:
        name = head.split(b" ", 2)[1].decode()
        path = f"{self.target}{name}"
        if ".." in name or not name.startswith("/") or not os.path.isfile(path):
            return self.send("404 Not Found", b"")
        with open(path, "rb", buffering=0) as file:
            if not (span := RANGE.search(head)):
                return self.send("200 OK", file.read())
            size, start = os.fstat(file.fileno()).st_size, int(span[1])
            if start >= size:
                return self.send("416 Range Not Satisfiable", b"")
            last = min(size - 1, int(span[2] or size))
            body = os.pread(file.fileno(), last + 1 - start, start)
        return self.send(f"206 Partial Content\r\nContent-Range: bytes {start}-{last}/{size}", body)

    def send(self, status: str, body: bytes) -> None:
        if not self.client.is_closing():
            head = f"HTTP/1.1 {status}\r\nContent-Length: {len(body)}\r\n\r\n"
            self.client.write(head.encode() + body)


class Relay(asyncio.Protocol):
    def __init__(self, client: asyncio.Transport) -> None:
        self.client = client

    def data_received(self, data: bytes) -> None:
        if not self.client.is_closing():
            self.client.write(data)

    def connection_lost(self, error: Exception | None) -> None:
        self.client.close()


class Proxy(Delayed):
    """Passes requests on to the loopback port `target`."""

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        loop = asyncio.get_running_loop()
        self.upstream = loop.create_task(
            loop.create_connection(lambda: Relay(transport), "127.0.0.1", self.target)
        )

    def pause_writing(self) -> None:
        """A client that reads slowly holds the server back, as it would without the proxy."""
        self.upstream.result()[0].pause_reading()

    def resume_writing(self) -> None:
        self.upstream.result()[0].resume_reading()

    def answer(self, head: bytes) -> None:
        self.upstream.add_done_callback(lambda done: done.result()[0].write(head + b"\r\n\r\n"))

    def connection_lost(self, error: Exception | None) -> None:
        self.upstream.add_done_callback(lambda done: done.result()[0].close())


def serve(listener: socket.socket, target: Path | int, requests: Any) -> None:
    async def forever() -> None:
        protocol = Files if isinstance(target, Path) else Proxy
        server = await asyncio.get_running_loop().create_server(
            lambda: protocol(target, requests), sock=listener, backlog=1024
        )
        await server.serve_forever()

    asyncio.run(forever())


@dataclass(frozen=True)
class Server:
    url: str
    requests: Any  # A shared counter.


@contextlib.contextmanager
def delaying(target: Path | int) -> Iterator[Server]:
    """Serve a folder, or stand before the server on a loopback port."""
    context = multiprocessing.get_context("spawn")
    with socket.socket() as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        listener.bind(("127.0.0.1", 0))
        listener.listen(1024)
        server = Server(f"http://127.0.0.1:{listener.getsockname()[1]}", context.RawValue("q"))
        process = context.Process(target=serve, args=(listener, target, server.requests))
        process.start()
        try:
            with socket.create_connection(listener.getsockname()) as probe:
                probe.shutdown(socket.SHUT_WR)
                probe.recv(1)  # It hangs up in turn once it is running.
            yield server
        finally:
            process.kill()
            process.join()
