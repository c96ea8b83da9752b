"""The whole job on every store, through its real client with default settings."""

import io
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from torch.utils.data import DataLoader

from mlindex import (
    Index,
    MultiLevelBatchSampler,
    RecordDataset,
    build_index,
    gc_index,
    verify_index,
)
from mlindex.storage import Location
from tests.storage.mocks import mounts, relay
from tests.storage.mocks.wire import xml_error

SAMPLE = Path(__file__).parents[2] / "sample_data"
PHOTOS = {f"photos/{path.name}": path.read_bytes() for path in sorted(SAMPLE.glob("photos/*"))[:12]}
CLOUD = pytest.mark.cloud
STORES = [
    "disk",
    "http",
    "mount",
    *(pytest.param(name, marks=CLOUD) for name in ("moto", "minio", "azurite", "oss", "hub")),
    *(pytest.param(name, marks=CLOUD) for name in ("gcs", "b2")),
]


@dataclass
class Place:
    """A folder at `url`. What is written to `written` appears there once it is published."""

    url: str
    options: dict
    written: str
    publish: Callable = lambda: None

    def put(self, files):
        for name, data in files.items():
            (Location.of(self.written, self.options) / name).write(data)
        self.publish()

    def build(self, inputs, **options):
        build_index(inputs, f"{self.written}/index", storage_options=self.options, **options)
        self.publish()
        return Index.open(f"{self.url}/index", self.options)


@pytest.fixture(params=STORES)
def place(request, tmp_path, monkeypatch):
    name, folder = request.param, str(tmp_path)
    if name == "mount":
        mounts.without_rename(monkeypatch, tmp_path)
    if name in ("disk", "mount"):
        yield Place(folder, {}, folder)
    elif name == "http":
        yield Place(request.getfixturevalue("http").url, {}, folder)
    elif name == "hub":
        repository = request.getfixturevalue("hub").create()
        yield Place(repository.url, {}, folder, lambda: repository.push(tmp_path))
    elif name == "b2":
        server, url = request.getfixturevalue("minio"), f"s3://bucket/{uuid.uuid4().hex}"
        refusal = xml_error(501, "NotImplemented")
        with relay.relay(server.endpoint, lambda r: "If-None-Match" in r.headers and refusal) as b2:
            yield Place(url, {**server.options, "endpoint_url": b2.url}, url)
    else:
        server = request.getfixturevalue(name)
        url = f"{server.url}/{uuid.uuid4().hex}"
        yield Place(url, server.options, url)


def rows(start, stop):
    return [{"id": n, "caption": f'a "photo", number {n}'} for n in range(start, stop)]


def as_csv(records):
    lines = (f'{r["id"]},"{r["caption"].replace(chr(34), chr(34) * 2)}"\r\n' for r in records)
    return ("id,caption\r\n" + "".join(lines)).encode()


def as_parquet(records):
    pq.write_table(pa.Table.from_pylist(records), file := io.BytesIO(), row_group_size=100)
    return file.getvalue()


def epoch(place):
    url = f"{place.url}/index"
    sampler = MultiLevelBatchSampler(url, 32, endless=False, storage_options=place.options)
    return sorted((record for batch in sampler for record in batch), key=lambda r: r["id"])


def test_an_index_is_built_grown_sampled_verified_and_collected(place):
    def manifests(count):  # A web server has no listing.
        names = [f"{place.url}/lists/part {n}.csv" for n in range(count)]
        return names if place.url.startswith("http") else f"{place.url}/lists/*.csv"

    small = {"block_rows": 16, "leaf_rows": 128, "fanout": 4}
    place.put({f"lists/part {n}.csv": as_csv(rows(n * 100, n * 100 + 100)) for n in range(2)})
    assert list(place.build(manifests(2), **small)) == rows(0, 200)

    place.put({"lists/part 2.csv": as_csv(rows(200, 300))})
    assert list(place.build(manifests(3), append=True)) == rows(0, 300)
    assert place.build(manifests(3), append=True).version == 2
    assert epoch(place) == rows(0, 300)

    place.put({"new.parquet": as_parquet(rows(500, 750))})
    place.build(f"{place.url}/new.parquet", overwrite=True, **small)
    before = len(Location.of(f"{place.written}/index", place.options).files())
    gc_index(f"{place.written}/index", place.options, keep_days=0)
    assert len(Location.of(f"{place.written}/index", place.options).files()) < before
    place.publish()
    assert verify_index(f"{place.url}/index", place.options).problems == {}
    assert epoch(place) == rows(500, 750)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.filterwarnings("ignore:This DataLoader will create")
@pytest.mark.parametrize("start", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_workers_fetch_media_after_their_parent_has(place, start):
    place.put(PHOTOS)
    wanted = {f"{place.url}/{name}": data for name, data in PHOTOS.items()}
    index = place.build(list(wanted) if place.url.startswith("http") else f"{place.url}/photos")
    sampler = MultiLevelBatchSampler(index, 4, endless=False)
    dataset = RecordDataset(fetch="path", storage_options=place.options)

    def fetched(**workers):
        loader = DataLoader(dataset, batch_sampler=sampler, collate_fn=list, **workers)
        return {record["path"]: record["__bytes__"] for batch in loader for record in batch}

    assert fetched() == wanted
    assert fetched(num_workers=2 if start == "fork" else 1, multiprocessing_context=start) == wanted
    assert fetched() == wanted
