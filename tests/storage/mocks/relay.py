"""A server in front of an emulator, which a test can have answer as the real service would."""

import contextlib
import http.client
from urllib.parse import urlsplit

from tests import servers
from tests.storage.mocks.wire import Handler


class RelayHandler(Handler):
    def respond(self, without=()):
        headers = {name: value for name, value in self.headers.items() if name not in without}
        target = urlsplit(self.path)._replace(scheme="", netloc="").geturl()  # As a proxy's is.
        with contextlib.closing(http.client.HTTPConnection(self.server.upstream)) as upstream:
            upstream.request(self.command, target, self.body, headers)
            response = upstream.getresponse()
            own = ("connection", "date", "server", "transfer-encoding")
            kept = {k.title(): v for k, v in response.headers.items() if k.lower() not in own}
            return response.status, kept, response.read()


@contextlib.contextmanager
def relay(upstream, intercept=None):
    with servers.http_server(".", RelayHandler) as server:
        server.upstream, server.intercept = urlsplit(upstream).netloc, intercept
        yield server
