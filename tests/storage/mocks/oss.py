"""Alibaba OSS's REST interface, as its API reference describes it. It checks signatures."""

import base64
import contextlib
import email.utils
import hashlib
import hmac
import threading
import time
import uuid
from urllib.parse import quote

from tests import servers
from tests.storage.mocks.wire import Handler, xml_error

REGION = "cn-hangzhou"
PAGE_KEYS = 5  # The service may return fewer than max-keys.
_SIGNED_PARAMETERS = ("bucketInfo", "partNumber", "uploadId", "uploads")


class OssHandler(Handler):
    def respond(self):
        bucket, _, key = self.name[1:].partition("/")
        if not self.is_signed(bucket, key):
            return xml_error(403, "SignatureDoesNotMatch")
        if bucket != "bucket":
            return xml_error(404, "NoSuchBucket")
        with self.server.lock:
            if "uploads" in self.query or "uploadId" in self.query:
                return self.multipart(key)
            return getattr(self, self.command.lower())(key) if key else self.list()

    def is_signed(self, bucket, key):
        """Like a new bucket, it takes only V4, unless `server.takes_v1`."""
        return self.has_v4(bucket, key) or (self.server.takes_v1 and self.has_v1(bucket, key))

    def has_v4(self, bucket, key):
        query = dict(self.query)
        given = query.pop("x-oss-signature", None) or self.headers.get("Authorization", "")[-64:]
        when = query.get("x-oss-date") or self.headers.get("x-oss-date", "")
        own = sorted((name.lower(), value) for name, value in self.headers.items())
        signed = ("x-oss-", "content-type", "content-md5")
        pairs = sorted((quote(name, ""), quote(value, "")) for name, value in query.items())
        request = [
            self.command,
            quote(f"/{bucket}/{key}"),
            "&".join(f"{name}={value}".rstrip("=") for name, value in pairs),
            "".join(f"{name}:{value}\n" for name, value in own if name.startswith(signed)),
            "",
            "UNSIGNED-PAYLOAD",
        ]
        scope = [when[:8], REGION, "oss", "aliyun_v4_request"]
        digest = hashlib.sha256("\n".join(request).encode()).hexdigest()
        secret = f"aliyun_v4{servers.SECRET}".encode()
        for text in (*scope, "\n".join(["OSS4-HMAC-SHA256", when, "/".join(scope), digest])):
            secret = hmac.digest(secret, text.encode(), "sha256")
        return given == secret.hex()

    def has_v1(self, bucket, key):
        own = sorted((name.lower(), value) for name, value in self.headers.items())
        names = [name for name in _SIGNED_PARAMETERS if name in self.query]
        query = "&".join(f"{name}={self.query[name]}".rstrip("=") for name in names)
        lines = [
            self.command,
            self.headers.get("Content-MD5", ""),
            self.headers.get("Content-Type", ""),
            self.query.get("Expires") or self.headers.get("Date", ""),
            *(f"{name}:{value}" for name, value in own if name.startswith("x-oss-")),
            f"/{bucket}/{key}{'?' if query else ''}{query}",
        ]
        digest = hmac.digest(servers.SECRET.encode(), "\n".join(lines).encode(), "sha1")
        given = self.query.get("Signature") or self.headers.get("Authorization", "")
        return given.rpartition(":")[2] == base64.b64encode(digest).decode()

    def get(self, key):
        if key not in self.server.files:
            return xml_error(404, "NoSuchKey")
        data, when = self.server.files[key]
        headers = {"ETag": etag(data), "Last-Modified": email.utils.formatdate(when, usegmt=True)}
        is_standard = self.headers.get("x-oss-range-behavior") == "standard"
        if (span := self.span()) and max(span[0], span[1] or 0) >= len(data) and not is_standard:
            return 200, headers, data
        return self.ranged(data, headers)

    head = get

    def put(self, key):
        if self.headers.get("x-oss-forbid-overwrite") == "true" and key in self.server.files:
            return xml_error(409, "FileAlreadyExists")
        self.server.files[key] = (self.body, time.time())
        return 200, {"ETag": etag(self.body)}, b""

    def delete(self, key):
        self.server.files.pop(key, None)
        return 204, {}, b""

    def multipart(self, key):
        uploads = self.server.uploads
        if "uploads" in self.query:
            uploads[upload := uuid.uuid4().hex] = {}
            return 200, {}, f"<Result><UploadId>{upload}</UploadId></Result>".encode()
        if self.command == "PUT":
            uploads[self.query["uploadId"]][int(self.query["partNumber"])] = self.body
            return 200, {"ETag": etag(self.body)}, b""
        parts = uploads.pop(self.query["uploadId"])
        if self.command == "POST":
            self.server.files[key] = (b"".join(parts[n] for n in sorted(parts)), time.time())
        return 200, {}, b""

    def list(self):
        prefix, delimiter = self.query.get("prefix", ""), self.query.get("delimiter")
        entries = {}
        for key, (data, when) in self.server.files.items():
            if not key.startswith(prefix):
                continue
            if delimiter and delimiter in key[len(prefix) :]:
                folder = key[: key.index(delimiter, len(prefix)) + 1]
                entries[folder] = (
                    f"<CommonPrefixes><Prefix>{quote(folder)}</Prefix></CommonPrefixes>"
                )
                continue
            stamp = time.strftime("%Y-%m-%dT%H:%M:%S.000Z", time.gmtime(when))
            entries[key] = (
                f"<Contents><Key>{quote(key)}</Key><LastModified>{stamp}</LastModified>"
                f"<ETag>{etag(data)}</ETag><Type>Normal</Type><Size>{len(data)}</Size>"
                "<StorageClass>Standard</StorageClass></Contents>"
            )
        rest = sorted(name for name in entries if name > self.query.get("marker", ""))
        page = rest[: min(int(self.query.get("max-keys", 100)), PAGE_KEYS)]
        more = f"<NextMarker>{quote(page[-1])}</NextMarker>" if len(page) < len(rest) else ""
        body = (
            "<ListBucketResult><EncodingType>url</EncodingType>"
            f"<IsTruncated>{'true' if more else 'false'}</IsTruncated>{more}"
            f"{''.join(entries[name] for name in page)}</ListBucketResult>"
        )
        return 200, {}, body.encode()


def etag(data):
    return f'"{hashlib.md5(data).hexdigest().upper()}"'


@contextlib.contextmanager
def oss():
    """A server with one bucket. Like the other stores', it has a `url` and `options`."""
    with servers.http_server(".", OssHandler) as server:
        server.files, server.uploads, server.lock = {}, {}, threading.Lock()
        server.options = {"endpoint": server.url, "key": servers.KEY, "secret": servers.SECRET}
        server.options["region"], server.takes_v1 = REGION, False
        server.url = "oss://bucket"
        yield server
