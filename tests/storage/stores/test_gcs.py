"""gcsfs, against the emulator."""

import gzip
import json
import uuid

import pytest

from mlindex import Index, RecordDataset, StorageError, build_index
from mlindex.storage import Location
from tests.storage.mocks.relay import relay

pytestmark = pytest.mark.cloud

ROWS = [{"id": n, "text": f"line {n}"} for n in range(20_000)]


def test_the_class_that_opens_grpc_is_never_made(gcs, monkeypatch):
    """It crashes forked workers. It only opens gRPC for Google's own hosts, so not in a test."""
    import gcsfs

    made = []
    initialise = gcsfs.core.GCSFileSystem.__init__

    def noted(self, **options):
        made.append(type(self))
        initialise(self, **options)

    monkeypatch.setattr(gcsfs.core.GCSFileSystem, "__init__", noted)
    assert not Location.of(f"{gcs.url}/missing", gcs.options | {"project": "new"}).exists()
    assert made == [gcsfs.core.GCSFileSystem]


def transcoding(request):
    """Every file has `Content-Encoding: gzip`, and is served as GCS's docs describe."""
    if request.query.get("alt") != "media":
        return None
    status, _, stored = request.respond(without=["Range"])
    if status != 200:
        return None
    if "gzip" in request.headers.get("Accept-Encoding", ""):
        return request.ranged(stored, {"Content-Encoding": "gzip"})
    return 200, {}, gzip.decompress(stored)


@pytest.fixture
def zipped(gcs):
    """A folder to which `put` uploads as `gsutil cp -Z` does."""
    with relay(gcs.options["endpoint_url"], transcoding) as server:
        server.options = gcs.options | {"endpoint_url": server.url}
        server.url = f"{gcs.url}/{uuid.uuid4().hex}"
        folder = Location.of(server.url, gcs.options)
        server.put = lambda name, data: (folder / name).write(gzip.compress(data))
        yield server


def test_a_manifest_with_gzip_encoding_gives_every_record(zipped, tmp_path):
    zipped.put("a.jsonl", "".join(json.dumps(row) + "\n" for row in ROWS).encode())
    index = build_index(
        f"{zipped.url}/a.jsonl", tmp_path, shuffle=False, storage_options=zipped.options
    )
    assert list(index) == ROWS


def test_media_and_an_index_with_gzip_encoding_are_inflated(zipped, tmp_path):
    build_index(ROWS[:500], tmp_path, block_rows=100)
    for path in tmp_path.rglob("*.*"):
        zipped.put(str(path.relative_to(tmp_path)), path.read_bytes())
    index = Index.open(zipped.url, zipped.options)
    assert (index[450], list(index)) == (ROWS[450], ROWS[:500])
    dataset = RecordDataset(fetch="path", storage_options=zipped.options)
    fetched = dataset[{"path": f"{zipped.url}/index.json"}]["__bytes__"]
    assert fetched == (tmp_path / "index.json").read_bytes()


def test_a_read_carries_the_token_and_the_project_that_pays(gcs):
    with relay(gcs.options["endpoint_url"]) as server:
        options = {"endpoint_url": server.url, "project": "test", "requester_pays": "payer"}
        url = f"{gcs.url}/{uuid.uuid4().hex}"
        Location.of(url, gcs.options).write(b"data")
        from google.oauth2.credentials import Credentials

        assert Location.of(url, options | {"token": Credentials("t0ken")}).read_range(1, 2) == b"at"
    (request,) = server.requests
    assert request.path.endswith("&userProject=payer")
    assert request.headers["Authorization"] == "Bearer t0ken"


def test_a_refusal_keeps_google_s_reason(gcs):
    refusal = (403, {}, b"reader@example.com does not have storage.objects.get access")
    with relay(gcs.options["endpoint_url"], lambda request: refusal) as server:
        file = Location.of(f"{gcs.url}/a", gcs.options | {"endpoint_url": server.url})
        with pytest.raises(StorageError, match=r"(?s)in 3 attempts.*storage\.objects\.get"):
            file.read()
