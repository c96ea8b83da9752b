import itertools
import struct

import numpy as np
import pyarrow as pa
import pytest

from mlindex import Index, ManifestError, Source, build_index
from mlindex.inputs.formats import tokens
from mlindex.storage import Location
from tests.engine.cluster import ray_cluster

# Each document is a list of sequences, as Megatron stores one that is split into sentences.
DOCUMENTS = [[[5, 6, 7]], [[8], [9, 60_000]], [], [[]], *([[n] * (n % 7)] for n in range(40))]
JOINED = [list(itertools.chain(*document)) for document in DOCUMENTS]


@pytest.fixture(autouse=True)
def small_windows(monkeypatch):
    monkeypatch.setattr(tokens, "_WINDOW", 9)
    monkeypatch.setattr(tokens, "FLAT_TOKENS", 8)


def megatron(read, dtype="<u2", name="corpus"):
    """Writes a pair, and returns its `.idx`."""
    sequences = list(itertools.chain(*DOCUMENTS))
    lengths = np.array(list(map(len, sequences)), "<i4")
    places = (lengths.cumsum() - lengths).astype("<i8") * np.dtype(dtype).itemsize
    firsts = np.cumsum([0, *map(len, DOCUMENTS)]).astype("<i8")
    code = {"<u2": 8, "<i4": 4}[dtype]
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, code, len(lengths), len(firsts))
    read.write(f"{name}.bin", np.array(list(itertools.chain(*sequences)), dtype).tobytes())
    return read.write(
        f"{name}.idx", header + b"".join(x.tobytes() for x in (lengths, places, firsts))
    )


def ids(result):
    return [record["input_ids"] for record in result.records]


@pytest.mark.parametrize("piece_bytes", [1, 30, 1 << 20])
@pytest.mark.parametrize("dtype", ["<u2", "<i4"])
def test_a_megatron_pair_gives_its_documents(read, dtype, piece_bytes):
    result = read(megatron(read, dtype), piece_bytes=piece_bytes)
    assert ids(result) == JOINED
    assert result.scan.schema.types == [pa.list_(pa.from_numpy_dtype(np.dtype(dtype)))]


@pytest.mark.parametrize("pattern", ["", "*", "*.idx"])
def test_a_pair_is_read_once_however_it_is_named(read, pattern):
    for name in "ab":
        megatron(read, name=f"data/{name}")
    assert ids(read(read.folder / "data" / pattern)) == JOINED * 2


def test_a_bin_alone_is_read_as_the_user_says(read):
    path = megatron(read).with_suffix(".bin")
    with pytest.raises(ManifestError, match=r"format='tokens:uint16'.*format='megatron'"):
        read(path)
    assert ids(read(path, format="megatron")) == JOINED
    flat = ids(read(read.folder / "corpus.*", format="tokens:uint16"))
    assert list(itertools.chain(*flat)) == list(itertools.chain(*JOINED))


def test_tokens_are_read_from_every_store(read, store):
    folder, index = Location.of(store.url, store.options), megatron(read)
    for path in (index, index.with_suffix(".bin")):
        (folder / path.name).write(path.read_bytes())
    assert ids(read(f"{store.url}/*", storage=store.options)) == JOINED


@pytest.mark.parametrize("suffix", ["idx", "bin"])
@pytest.mark.parametrize("kept", [0, 5, 40, -2])
def test_a_cut_off_half_of_a_pair_is_named(read, suffix, kept):
    index = megatron(read)
    path = index.with_suffix(f".{suffix}")
    path.write_bytes(path.read_bytes()[:kept])
    for named, format in ((index, None), (index.with_suffix(".bin"), "megatron")):
        with pytest.raises(ManifestError, match=rf"corpus\.{suffix} is cut off"):
            read(named, format=format)


def test_an_index_without_its_tokens_or_with_wrong_places_is_refused(read):
    index = megatron(read)
    data = bytearray(index.read_bytes())
    data[34 + 4 * 44 + 8 * 20] ^= 2
    index.write_bytes(data)
    with pytest.raises(ManifestError, match=r"corpus\.idx is damaged"):
        read(index)
    index.with_suffix(".bin").unlink()
    with pytest.raises(ManifestError, match=r"half of Megatron's pair.*corpus\.bin"):
        read(index)


@pytest.mark.parametrize("piece_bytes", [1, 40, 1 << 20])
@pytest.mark.parametrize("end", [[], [4, 4]])
def test_a_flat_file_is_cut_after_each_eos_or_else_evenly(read, piece_bytes, end):
    documents = [[0], [1, 2, 0], [0], [*range(1, 30), 0], [65_535, 0], *([end] if end else [])]
    flat = list(itertools.chain(*documents))
    path = read.write("train.bin", np.array(flat, "<u2").tobytes())
    options = {"format": "tokens:uint16", "piece_bytes": piece_bytes}
    assert ids(read(path, eos=0, **options)) == documents
    assert ids(read(path, **options)) == [flat[at : at + 8] for at in range(0, len(flat), 8)]
    with pytest.raises(ManifestError, match=r"train\.bin has no token 70000"):
        read(path, eos=70_000, **options)


def test_a_flat_file_is_refused_if_it_is_not_just_whole_tokens(read):
    np.save(read.folder / "a.npy", np.arange(4))
    for path, cause in [
        (read.write("odd.bin", bytes(7)), r"odd\.bin is cut off"),
        (read.write("a.bin.gz", bytes(8)), "is compressed"),
        (read.folder / "a.npy", "has a header"),
    ]:
        with pytest.raises(ManifestError, match=cause):
            read(path, format="tokens:uint16")


@pytest.mark.parametrize("format", [None, "tokens:uint16"])
def test_the_header_of_llm_c_is_not_read_as_tokens(read, format):
    data = struct.pack("<256i3H", 20240520, 1, 3, *[0] * 253, 7, 8, 9)
    assert ids(read.text(data, "a.bin", format=format)) == [[7, 8, 9]]
    with pytest.raises(ManifestError, match=r"a\.bin is cut off"):
        read.text(data[:-2], "a.bin", format=format)


@pytest.mark.parametrize("dtype", ["<u2", ">i4", "<i8"])
def test_an_array_gives_its_rows_or_is_flat(read, dtype):
    array, path = np.arange(12).astype(dtype), read.folder / "a.npy"
    np.save(path, array.reshape(4, 3))
    assert ids(read(path, piece_bytes=13)) == array.reshape(4, 3).tolist()
    np.save(path, array)
    assert ids(read(path, eos=9)) == [list(range(10)), [10, 11]]
    path.write_bytes(path.read_bytes()[:-8])
    with pytest.raises(ManifestError, match=r"a\.npy is cut off"):
        read(path)


@pytest.mark.parametrize(
    ("array", "cause"),
    [
        (np.zeros((2, 3), "float32"), "holds float32.*media='npy'"),
        (np.zeros((2, 3, 4), "uint8"), "in the shape"),
        (np.zeros((2, 3), "uint16", order="F"), "stored by columns"),
    ],
)
def test_an_array_that_is_not_rows_of_tokens_is_refused(read, array, cause):
    np.save(read.folder / "a.npy", array)
    with pytest.raises(ManifestError, match=cause):
        read(read.folder / "a.npy")


def test_a_bare_file_that_is_called_npy_gets_advice_that_reads_it(read):
    with pytest.raises(ManifestError, match="format='tokens:uint16'"):
        read.text(b"\1\0\2\0", "a.npy")
    assert ids(read.text(b"\1\0\2\0", "a.npy", format="tokens:uint16")) == [[1, 2]]


def test_a_document_over_the_limit_is_refused(read, monkeypatch):
    monkeypatch.setattr(tokens, "_MOST_DOCUMENT_BYTES", 10)
    with pytest.raises(ManifestError, match="a record of 6 tokens, which is over the limit"):
        read(megatron(read))


def test_a_build_stores_the_tokens(read):
    build_index(megatron(read), read.folder / "index")
    assert [record["input_ids"] for record in Index.open(read.folder / "index")] == JOINED


@pytest.mark.ray
@pytest.mark.filterwarnings(
    "ignore::ResourceWarning",
    "ignore::FutureWarning",
    "ignore::pytest.PytestUnraisableExceptionWarning",
)
def test_a_cluster_reads_the_same_tokens(read, tmp_path_factory):
    flat = read.write("train.bin", np.array([4, 0, 5, 6, 0], "<u2").tobytes())
    sources = {"pair": megatron(read), "flat": Source(flat, format="tokens:uint16", eos=0)}
    with ray_cluster(tmp_path_factory.mktemp("home"), nodes=1) as address:
        index = build_index(sources, read.folder / "index", engine="ray", ray_address=address)
    assert [record["input_ids"] for record in index] == [*JOINED, [4, 0], [5, 6, 0]]


def test_the_last_token_may_be_one_of_numpys_numbers(read):
    tokens = np.array([5, 0, 7, 0], "uint16")
    result = read.text(tokens.tobytes(), "a.bin", format="tokens:uint16", eos=tokens[-1])
    assert result.rows == [([5, 0],), ([7, 0],)]
