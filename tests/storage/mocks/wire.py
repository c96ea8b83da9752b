"""What the mocks of stores' wire protocols share."""

import re
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler
from urllib.parse import parse_qsl, unquote


@dataclass
class Heard:
    """A request, with its path as it was sent, and the size of the answer's body."""

    method: str
    path: str
    headers: object
    status: int
    sent: int


class Handler(BaseHTTPRequestHandler):
    """Answers with what `respond` returns, (status, headers, body), and logs to `server.requests`.

    `server.intercept(handler)`, if it is set, is asked first. It may return an answer.
    """

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle_any(self):
        path, _, query = self.path.partition("?")
        self.name, self.query = unquote(path), dict(parse_qsl(query, keep_blank_values=True))
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        intercept = getattr(self.server, "intercept", None)
        status, headers, body = (intercept and intercept(self)) or self.respond()
        sent = b"" if self.command == "HEAD" else body
        self.server.requests.append(Heard(self.command, self.path, self.headers, status, len(sent)))
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(sent)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = handle_any

    def span(self):
        """The first and last byte that the request asks for. The last may be None."""
        found = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        return found and (int(found[1]), int(found[2]) if found[2] else None)

    def ranged(self, data, headers=None):
        headers = headers or {}
        if not (span := self.span()):
            return 200, headers, data
        first, last = span
        if first >= len(data):
            return 416, {"Content-Range": f"bytes */{len(data)}"}, b""
        body = data[first : None if last is None else last + 1]
        sent = f"bytes {first}-{first + len(body) - 1}/{len(data)}"
        return 206, {**headers, "Content-Range": sent}, body

    def log_message(self, *args):
        pass


def xml_error(status, code, headers=None):
    body = f"<Error><Code>{code}</Code><Message>Refused.</Message></Error>"
    return status, headers or {}, body.encode()


def failing(wanted, answer, times=1):
    """An `intercept` that gives `answer` to the first `times` requests that are `wanted`."""
    left = iter(range(times))
    return lambda request: answer if wanted(request) and next(left, None) is not None else None
