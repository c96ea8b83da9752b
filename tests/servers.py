"""Servers that the tests start for themselves, all on loopback."""

import base64
import contextlib
import http.client
import os
import random
import re
import socket
import struct
import subprocess
import sys
import threading
import time
from collections import Counter
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from ipaddress import ip_address
from pathlib import Path
from urllib.parse import unquote, urlsplit

KEY, SECRET = "test-access-key", "test-secret-key"


def reserved_port():
    """A bound socket, which keeps its port from others until it is closed."""
    holder = socket.socket()
    holder.bind(("127.0.0.1", 0))
    return holder


def free_port():
    with reserved_port() as holder:
        return holder.getsockname()[1]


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
class Emulator:
    """Another cloud's emulator with one bucket, at `url`."""

    url: str
    options: dict


@contextlib.contextmanager
def azurite(folder):
    """Azurite's blob service, which must be on the PATH."""
    import adlfs

    port, key = free_port(), base64.b64encode(SECRET.encode()).decode()
    command = ["azurite-blob", "--blobHost", "127.0.0.1", "--blobPort", str(port), "--silent"]
    command += ["--inMemoryPersistence", "--skipApiVersionCheck", "--disableTelemetry"]
    with running(command, port, {"HOME": str(folder), "AZURITE_ACCOUNTS": f"account:{key}"}):
        options = {
            "connection_string": "DefaultEndpointsProtocol=http;AccountName=account;"
            f"AccountKey={key};BlobEndpoint=http://127.0.0.1:{port}/account;"
        }
        adlfs.AzureBlobFileSystem(**options).mkdir("bucket")
        yield Emulator("az://bucket", options)


@contextlib.contextmanager
def gcs():
    """gcp-storage-emulator, which must be on the PATH. It ignores conditions on writes."""
    port = free_port()
    command = ["gcp-storage-emulator", "start", "--host", "127.0.0.1", "--port", str(port)]
    with running([*command, "--no-store-on-disk", "--default-bucket", "bucket", "--quiet"], port):
        endpoint = f"http://127.0.0.1:{port}"
        yield Emulator(
            "gs://bucket", {"endpoint_url": endpoint, "token": "anon", "project": "test"}
        )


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
                reader.seek(min(start, size))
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
def http_server(folder, handler=FileHandler, port=0, tls=None):
    """Serve `folder`. The server has its `url` and the `requests` that it has answered."""
    with LoopbackServer(("127.0.0.1", port), handler) as server:
        server.folder, server.requests = Path(folder), []
        server.url = f"{'https' if tls else 'http'}://127.0.0.1:{server.server_port}"
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def self_signed(folder):
    """A PEM file with a key and its certificate for 127.0.0.1."""
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    key, name = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string("CN=test")
    now, day = datetime.now(UTC), timedelta(days=1)
    address = x509.SubjectAlternativeName([x509.IPAddress(ip_address("127.0.0.1"))])
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    certificate = builder.add_extension(address, critical=False).sign(key, hashes.SHA256())
    pem, file = serialization.Encoding.PEM, folder / "certificate.pem"
    plain = (serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    file.write_bytes(key.private_bytes(pem, *plain) + certificate.public_bytes(pem))
    return file


FAULTS = ("5xx", "throttle", "reset", "lost", "stall", "short", "corrupt", "expired", "no-range")
_REFUSALS = {
    "5xx": [(500, "InternalError"), (502, "BadGateway"), (504, "GatewayTimeout")],
    "throttle": [(503, "SlowDown"), (429, "TooManyRequests")],
    "expired": [(400, "ExpiredToken"), (403, "ExpiredToken")],
}


class FaultyHandler(BaseHTTPRequestHandler):
    """Passes requests on to `server.upstream`, and spoils the share `server.rate` of them.

    A "reset" comes before the upstream hears the request, and "lost" after it has acted on it.
    """

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def relay(self):
        server = self.server
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        fault = (
            server.random.choice(server.faults) if server.random.random() < server.rate else None
        )
        fault = server.script.pop(0) if server.script else fault
        server.made[fault] += 1
        server.paths.append(self.path)
        server.authorization = self.headers.get("Authorization")
        if fault in _REFUSALS:
            return self.refuse(*server.random.choice(_REFUSALS[fault]))
        if fault == "reset":
            return self.reset()
        if fault == "corrupt" and self.command == "PUT" and body:
            if not server.checks_uploads:
                return self.refuse(400, "BadDigest")
            body = self.flipped(body)
        sent = dict(self.headers)
        if fault == "no-range" and sent.pop("Range", None) and "X-Amz-Date" in sent:
            sent = self.signed_again(sent)
        with contextlib.closing(http.client.HTTPConnection(server.upstream)) as upstream:
            upstream.request(self.command, self.path, body, sent)
            response = upstream.getresponse()
            status, headers, body = response.status, dict(response.headers), response.read()
        if fault == "lost":
            return self.reset()
        # Only TLS protects a listing, so only a file's content is flipped.
        if fault == "corrupt" and body and status < 300 and "list-type" not in self.path:
            body = self.flipped(body)
        if self.command != "HEAD":
            headers["Content-Length"] = len(body)
        if fault not in ("short", "stall"):
            return self.answer(status, headers, body)
        if body:
            self.answer(status, headers, body[: len(body) // 2])
        if fault == "stall":
            server.stalling.set()
            server.closing.wait()
        self.close_connection = True
        return None

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay

    def signed_again(self, headers):
        """botocore's signature covers the Range header."""
        from botocore import auth, awsrequest, credentials

        url = f"http://{headers['Host']}{self.path}"
        request = awsrequest.AWSRequest(self.command, url, headers)
        auth.S3SigV4Auth(credentials.Credentials(KEY, SECRET), "s3", "us-east-1").add_auth(request)
        return dict(request.headers)

    def flipped(self, body):
        data = bytearray(body)
        data[self.server.random.randrange(len(data))] ^= 1 << self.server.random.randrange(8)
        return bytes(data)

    def refuse(self, status, code):
        # Like a real server's, the message repeats the request, signature and all.
        message = f"Refused {self.path.replace('&', '&amp;')}"
        body = f"<Error><Code>{code}</Code><Message>{message}</Message></Error>".encode()
        self.answer(status, {"Content-Length": len(body)}, b"" if self.command == "HEAD" else body)

    def answer(self, status, headers, body):
        self.send_response_only(status)
        for name, value in headers.items():
            if name.lower() not in ("connection", "transfer-encoding"):
                self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def reset(self):
        self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.connection.close()
        self.close_connection = True

    def log_message(self, *args):
        pass


@contextlib.contextmanager
def faulty_proxy(upstream, rate=0.2, faults=FAULTS, *, checks_uploads=False):
    """A proxy of the loopback server at the URL `upstream`. Set `rate` or `faults` at any time.

    The faults in `script` come first, and `made` counts all. Unless the upstream `checks_uploads`
    against their checksums, as MinIO does, the proxy refuses a corrupt upload in its place.
    """
    with http_server(".", FaultyHandler) as server:
        server.upstream, server.checks_uploads = urlsplit(upstream).netloc, checks_uploads
        server.rate, server.faults, server.script = rate, faults, []
        server.random, server.made, server.paths = random.Random(0), Counter(), []
        server.stalling, server.closing = threading.Event(), threading.Event()
        try:
            yield server
        finally:
            server.closing.set()
