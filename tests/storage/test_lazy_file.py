"""`fetch_as="file"`: what is read is right, and little else is moved."""

import gzip
import io
import os
import pickle
import random

import av
import numpy as np
import pytest
import xxhash
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from mlindex import (
    ArgumentError,
    CorruptIndexError,
    MultiLevelBatchSampler,
    NotFoundError,
    ReadOptions,
    RecordDataset,
    StorageError,
    build_index,
)
from tests import servers
from tests.inputs.media.files import tar, zipped
from tests.storage.mocks.wire import Handler

DATA = random.Random(0).randbytes(1_500_000)
MEMBER = f"#bytes=100-1299999&xxh3={xxhash.xxh3_64_hexdigest(DATA[100:1_300_000])}"


@pytest.fixture(autouse=True)
def data(tmp_path):
    (tmp_path / "data").write_bytes(DATA)


def opened(path, **options):
    return RecordDataset(fetch="path", fetch_as="file", **options)[{"path": path}]["__bytes__"]


@pytest.mark.parametrize(("tail", "content"), [("", DATA), (MEMBER, DATA[100:1_300_000])], ids="ab")
@settings(max_examples=15, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.tuples(st.integers(0, 1_600_000), st.integers(-1, 400_000)), max_size=4))
def test_it_reads_as_a_file_in_memory_does(tmp_path, tail, content, steps):
    file, model = opened(f"{tmp_path}/data{tail}"), io.BytesIO(content)
    assert file.seek(-3, io.SEEK_END) == model.seek(-3, io.SEEK_END)
    for position, size in steps:
        assert file.read(size) == model.read(size)
        assert (file.tell(), file.seek(position)) == (model.tell(), model.seek(position))
        file = pickle.loads(pickle.dumps(file))
    assert file.read() == model.read()


def test_requests_grow_while_it_is_read_in_order_and_are_cached(http, tmp_path):
    read = ReadOptions(cache_dir=tmp_path / "cache")
    dataset = RecordDataset(fetch="path", fetch_as="file", read=read)
    for _ in range(2):
        file = dataset[{"path": f"{http.url}/data{MEMBER}"}]["__bytes__"]
        assert b"".join(file.read(1000) for _ in range(900)) == DATA[100:900_100]
    assert [request.sent >> 10 for request in http.requests] == [128, 256, 512]


def test_faults_are_retried(http):
    with servers.faulty_proxy(http.url, 0) as proxy:
        file = opened(f"{proxy.url}/data")
        proxy.script += ["5xx", "reset", "short"]
        assert file.read(10) == DATA[:10]
    assert not proxy.script


@pytest.mark.parametrize("pack", [tar, zipped])
def test_a_small_member_is_checked_whole(tmp_path, pack):
    shard = tmp_path / ("a.tar" if pack is tar else "a.zip")
    shard.write_bytes(whole := pack({"a.jpg": DATA[:999]}))
    [record] = build_index(shard, tmp_path / "index")
    assert opened(record["path"]).read() == DATA[:999]
    shard.write_bytes(whole.replace(DATA[500:510], bytes(10)))
    with pytest.raises(CorruptIndexError):
        opened(record["path"])


def test_a_large_member_is_checked_if_it_is_read_at_once(tmp_path):
    (tmp_path / "data").write_bytes(DATA[::-1])
    with pytest.raises(CorruptIndexError, match="checksum"):
        opened(f"{tmp_path}/data{MEMBER}").read()


def test_what_cannot_be_a_file_is_an_error(tmp_path):
    class Encoded(Handler):
        def respond(self):
            return self.ranged(gzip.compress(bytes(10_000)), {"Content-Encoding": "gzip"})

    with servers.http_server(".", Encoded) as site, pytest.raises(OSError, match="only as bytes"):
        opened(f"{site.url}/a").read()
    with pytest.raises(NotFoundError):
        opened(f"{tmp_path}/missing")
    index = build_index([{"path": f"{tmp_path}/data"}], tmp_path / "index")
    batch = next(iter(MultiLevelBatchSampler(index, 1, record_format="arrow")))
    with pytest.raises(ArgumentError, match="Arrow batch cannot hold files"):
        RecordDataset(fetch="path", fetch_as="file")[batch]


def test_pyav_moves_little_more_than_the_clip_that_it_decodes(tmp_path, http):
    noise = np.random.default_rng(0).integers(-9999, 9999, (1, 600 * 8000), np.int16)
    with av.open(tmp_path / "long.wav", "w") as container:
        stream = container.add_stream("pcm_s16le", rate=8000, layout="mono")
        frame = av.AudioFrame.from_ndarray(noise, "s16", "mono")
        frame.sample_rate, frame.pts = 8000, 0
        container.mux(stream.encode(frame))
    with av.open(opened(f"{http.url}/long.wav")) as container:
        container.seek(400 * av.time_base)
        frame = next(container.decode(audio=0))
    assert frame.time == 400
    assert (frame.to_ndarray() == noise[:, 400 * 8000 :][:, : frame.samples]).all()
    assert sum(request.sent for request in http.requests) < noise.nbytes / 10


def test_a_pipe_is_not_taken_for_an_empty_file(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "empty").touch()
    dataset = RecordDataset(fetch="path", fetch_as="file")
    assert dataset[{"path": str(tmp_path / "empty")}]["__bytes__"].read() == b""
    with pytest.raises(StorageError, match="not a regular file"):
        dataset[{"path": str(tmp_path / "pipe")}]
