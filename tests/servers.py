"""Servers that the tests start for themselves, all on loopback."""

import contextlib
import os
import re
import socket
import subprocess
import sys
import threading
import time
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

KEY, SECRET = "test-access-key", "test-secret-key"


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextlib.contextmanager
def running(command, port, env=None):
    """Run a server process until the block ends. It is listening when the block begins."""
    process = subprocess.Popen(
        command,
        env={**os.environ, **(env or {})},
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )
    try:
        deadline = time.monotonic() + 120
        while True:
            with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port), 1):
                break
            if process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"{command[0]} did not start")
            time.sleep(0.05)
        yield
    finally:
        process.kill()
        process.wait()


@dataclass
class S3:
    """An S3 server with one bucket, at `url`."""

    endpoint: str
    url: str = "s3://bucket"

    @property
    def options(self):
        return {"endpoint_url": self.endpoint, "key": KEY, "secret": SECRET}

    def with_bucket(self):
        import s3fs

        s3fs.S3FileSystem(**self.options).mkdir(self.url)
        return self


@contextlib.contextmanager
def moto():
    port = free_port()
    with running([sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)], port):
        yield S3(f"http://127.0.0.1:{port}").with_bucket()


@contextlib.contextmanager
def minio(folder):
    """MinIO, which must be on the PATH, storing its data in `folder`."""
    port = free_port()
    env = {
        "HOME": str(folder),
        "MINIO_ROOT_USER": KEY,
        "MINIO_ROOT_PASSWORD": SECRET,
        "MINIO_UPDATE": "off",
        "MINIO_BROWSER": "off",
        "MINIO_CALLHOME_ENABLE": "off",
    }
    command = ["minio", "server", f"{folder}/data", "--address", f"127.0.0.1:{port}", "--quiet"]
    with running(command, port, env):
        yield S3(f"http://127.0.0.1:{port}").with_bucket()


@dataclass
class Request:
    method: str
    path: str
    sent: int


class FileHandler(BaseHTTPRequestHandler):
    """Serves the files under `server.folder`, with ranges, and logs to `server.requests`."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        path = unquote(urlsplit(self.path).path).lstrip("/")
        file = self.server.folder / path
        status, body, headers = 404, b"", {}
        if file.is_file():
            size = file.stat().st_size
            status, start, end = 200, 0, size
            if span := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")):
                start, end = int(span[1]), min(size, int(span[2] or size) + 1)
                status = 206 if start < size else 416
                headers["Content-Range"] = f"bytes {start}-{end - 1}/{size}"
            with file.open("rb") as reader:
                reader.seek(start)
                body = reader.read(max(0, end - start))
        self.server.requests.append(Request(self.command, path, len(body)))
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *args):
        pass


class LoopbackServer(ThreadingHTTPServer):
    request_queue_size = 1024

    def handle_error(self, request, client_address):
        if not isinstance(sys.exception(), ConnectionError):  # A client may hang up at any time.
            super().handle_error(request, client_address)


@contextlib.contextmanager
def http_server(folder, handler=FileHandler):
    """Serve `folder`. The server has its `url` and the `requests` that it has answered."""
    with LoopbackServer(("127.0.0.1", 0), handler) as server:
        server.folder, server.requests = Path(folder), []
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
