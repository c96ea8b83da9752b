"""What the code assumes of each client, and the errors for a store that cannot be used."""

import multiprocessing
import sys

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem

from mlindex import ArgumentError, Index, MissingExtraError, NotFoundError, StorageError
from mlindex.storage import Location, RetryPolicy
from tests import servers
from tests.indexes import write_index

S3_SERVERS = ["moto", pytest.param("minio", marks=pytest.mark.cloud)]


def through(proxy, server, path="", **policy):
    options = {**server.options, "endpoint_url": proxy.url}
    return Location.of(f"{server.url}/{path}", options, RetryPolicy(**policy))


def test_an_s3_read_is_one_request_whatever_happens(moto):
    with servers.faulty_proxy(moto.endpoint, 0, ["throttle"]) as proxy:
        file = through(proxy, moto, "one-request", retries=0)
        file.write(b"data")
        assert (file.read(), file.read_range(1, 2), file.read_range(0, 0)) == (b"data", b"at", b"")
        proxy.rate = 1
        with pytest.raises(StorageError):
            file.read()
        assert proxy.made == {None: 3, "throttle": 1}
    assert file.connection.store.fs.s3.meta.config.max_pool_connections >= 64


@pytest.mark.parametrize("server", S3_SERVERS)
def test_a_create_whose_answer_is_lost_is_still_ours(request, server):
    server = request.getfixturevalue(server)
    with servers.faulty_proxy(server.endpoint, 0.5, ["lost", "corrupt"]) as proxy:
        folder = through(proxy, server, "lost-answers")
        assert all((folder / str(n)).create(b"ours") for n in range(4))
        assert proxy.made["lost"]


def test_an_error_in_a_client_s_own_code_is_not_retried(monkeypatch):
    monkeypatch.setattr(MemoryFileSystem, "info", lambda *args: {}["size"])
    file = Location.of("memory://file")
    with pytest.raises(StorageError, match=r"Could not find memory://file\. KeyError"):
        file.info()
    assert file.traffic.requests == 1


def test_a_spawned_process_reads_an_index(moto):
    index = write_index(f"{moto.url}/spawned", {"a": 20}, options=moto.options)
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert pool.apply(list, (index,)) == list(index)


def test_urls_are_parsed_literally(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for text in ("a::b", "a?b=c#d", "a[1]*"):
        assert str(Location.of(text)) == str(Location.of(f"file://{tmp_path}/{text}/"))
    assert str(Location.of("S3://bucket/a?b/") / "c") == "s3://bucket/a?b/c"
    assert Location.of("memory://a") != Location.of("/a")


@pytest.mark.parametrize(
    ("url", "options", "message"),
    [
        ("", None, "Expected a path or URL"),
        (b"path", None, "Expected a path or URL"),
        ("path", "anon=true", "storage_options must be a dict"),
        ("s4://bucket", None, "knows no s4://"),
        ("simplecache::s3://bucket", None, "chained URL"),
        ("zip://a.csv::s3://bucket/a.zip", None, "chained URL"),
        ("s3://key:pass/word@bucket/a", None, "Give the keys for s3://bucket/a in"),
    ],
)
def test_a_url_that_cannot_be_used_is_refused(url, options, message):
    with pytest.raises(ArgumentError, match=message):
        Location.of(url, options)


@pytest.mark.parametrize(
    ("protocol", "package", "extra"),
    [
        ("s3", "s3fs", "s3"),
        ("gs", "gcsfs", "gcs"),
        ("az", "adlfs", "azure"),
        ("oss", "ossfs", "oss"),
        ("hf", "huggingface_hub", "hf"),
    ],
)
def test_a_missing_extra_is_named(monkeypatch, protocol, package, extra):
    monkeypatch.delitem(sys.modules["fsspec.registry"]._registry, protocol, raising=False)
    monkeypatch.setitem(sys.modules, package, None)
    assert protocol not in fsspec.registry
    with pytest.raises(MissingExtraError, match=f"pip install {package}.*'{extra}' extra"):
        Index.open(f"{protocol}://bucket/index")


@pytest.mark.parametrize("server", [*S3_SERVERS, pytest.param("azurite", marks=pytest.mark.cloud)])
def test_a_missing_bucket_is_named(request, server):
    server = request.getfixturevalue(server)
    url = server.url.replace("bucket", "mistyped")
    with pytest.raises(
        NotFoundError, match=r"mistyped/index\.json does not exist, and nor does its"
    ):
        Index.open(url, server.options)
    with pytest.raises(StorageError, match="mistyped/a: its bucket does not exist"):
        Location.of(f"{url}/a", server.options).write(b"a")


@pytest.mark.cloud
@pytest.mark.parametrize("wrong", ["key", "secret"])
def test_wrong_keys_are_reported_soon(minio, wrong):
    with pytest.raises(StorageError, match=r"in 3 attempts.*Check the credentials") as caught:
        Index.open(minio.url, {**minio.options, wrong: "mistyped"})
    assert "mistyped" not in str(caught.value)


@pytest.mark.parametrize("protocol", ["http", "s3"])
def test_a_dead_endpoint_is_reported_soon(tmp_path, protocol):
    with servers.http_server(tmp_path) as server:
        dead = servers.S3(server.url)
    url, options = (dead.url, dead.options) if protocol == "s3" else (dead.endpoint, None)
    with pytest.raises(
        StorageError, match=rf"in 3 attempts.*{server.server_port}.*Check the address"
    ):
        (Location.of(url, options, RetryPolicy(retries=4)) / "index.json").read()


def test_http_is_never_written(http):
    file = Location.of(f"{http.url}/file")
    for action in (file.write, file.create, lambda _: file.delete()):
        with pytest.raises(StorageError, match="HTTP is read-only"):
            action(b"data")
    assert http.requests == []


def test_http_files_are_described_and_read(tmp_path, http):
    for name, data in {"empty": b"", "a b": b"0123456789"}.items():
        (tmp_path / name).write_bytes(data)
        file = Location.of(f"{http.url}/{name}")
        with file.open() as reader:
            assert reader.read() == file.read() == file.read(100) == data
        assert file.info().size == len(data)
    assert not (file.parent / "missing").exists()


def test_a_file_in_the_place_of_a_folder_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(StorageError, match=r"Could not write .*file/a\. NotADirectoryError"):
        Location.of(tmp_path / "file/a").create(b"a")
