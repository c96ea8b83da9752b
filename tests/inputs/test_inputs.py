import gzip
import io

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from mlindex.engine.pieces import key_of
from mlindex.errors import ArgumentError, ManifestError, NotFoundError
from mlindex.inputs import InputOptions
from mlindex.storage import Location

TABLE = pa.table({"n": range(100), "tags": [["a"]] * 100})


def parquet(table=TABLE):
    data = io.BytesIO()
    pq.write_table(table, data, row_group_size=10)
    return data.getvalue()


def test_a_literal_name_wins_over_a_glob(read):
    read.write("a1.csv", "n\n1\n")
    assert read(read.folder / "a[1].csv").rows == [(1,)]
    assert read(read.write("a[1].csv", "n\n2\n")).rows == [(2,)]


def test_what_names_no_records_is_an_error(read):
    path = read.write("a.csv", "n\n1\n")
    for source, error, cause in [
        (read.folder / "b.csv", NotFoundError, "does not exist"),
        (read.folder / "*.tsv", NotFoundError, "No file matches"),
        ([], ManifestError, "empty"),
        (iter([]), ManifestError, "empty"),
        (pa.table({}), ManifestError, "no records"),
        ([{}], ManifestError, "no records"),
        ([path, read.folder / "*.csv"], ArgumentError, "named twice"),
        ({"n": [1]}, ArgumentError, "not dict"),
        ([1], ArgumentError, "not 1"),
    ]:
        with pytest.raises(error, match=cause):
            read(source)


def test_an_empty_table_gives_its_fields_and_no_pieces(read):
    result = read(TABLE[:0]).scan
    assert (result.schema, result.pieces) == (read(TABLE).scan.schema, [])
    assert read(TABLE[:0], schema=result.schema).scan.schema == result.schema


def test_a_folder_of_shards_is_read_without_its_bookkeeping(read):
    for name in ("part-1.parquet", "part-0.parquet"):
        read.write(f"out/{name}", parquet())
    for name in ("_SUCCESS", ".part-0.parquet.crc", "README.md", "0_stats.json"):
        read.write(f"out/{name}", "x")
    result = read(read.folder / "out", piece_bytes=300)
    assert result.records == TABLE.to_pylist() * 2
    assert len(result.scan.pieces) > 4
    assert result.scan.notes == ["part-0.parquet and 1 other: Parquet"]
    read.write("out/more.csv", "n\n1\n")
    with pytest.raises(ManifestError, match="several kinds"):
        read(read.folder / "out")


def test_an_unknown_format_is_refused_before_anything_is_read(read):
    with pytest.raises(ArgumentError, match="Did you mean 'parquet'"):
        read([{"n": 1}], format="parqet")


def test_the_folders_of_a_partitioned_table_give_their_fields(read):
    table = pa.table({"n": [1, 2, 3], "year": [2020, 2021, None], "kind": ["a/b", "c d", "c d"]})
    folder = read.folder / "run=7"
    pq.write_to_dataset(table, folder, ["year", "kind"])
    result = read(folder)
    assert result.records == table.to_pylist()
    assert "run=... is not read as a field" in result.notes
    assert read(folder / "year=2021", schema=result.scan.schema).rows == [(2, 2021, "c d")]
    assert read(folder, schema=pa.schema({"n": pa.int64()})).rows == [(1,), (2,), (3,)]


def test_an_append_that_lacks_a_folders_field_is_told_how_to_give_it(read):
    schema = pa.schema({"n": pa.int64(), "year": pa.int64()})
    with pytest.raises(ManifestError, match="in a folder named year=VALUE/"):
        read.text("n\n1\n", "a.csv", schema=schema)
    assert read.text("n\n1\n", "year=2024/a.csv", schema=schema).rows == [(1, 2024)]


def test_a_cut_off_parquet_file_is_named(read):
    with pytest.raises(ManifestError, match=r"a\.bin cannot be read as Parquet"):
        read.text(parquet()[:-50], "a.bin")


def test_every_format_is_read_from_every_store(read, store):
    folder, stream = Location.of(store.url, store.options), io.BytesIO()
    with pa.ipc.new_stream(stream, TABLE.schema) as writer:
        writer.write_table(TABLE, max_chunksize=7)
    files = {
        "a": parquet(),
        "b": stream.getvalue(),
        "c": "".join(f'{{"n": {n}, "tags": ["a"]}}\n' for n in range(100)).encode(),
    }
    for name, data in files.items():
        (folder / name).write(data)
    result = read(f"{store.url}/*", storage=store.options, piece_bytes=1000)
    assert result.records == TABLE.to_pylist() * 3


def test_compressed_text_is_read_over_http(read, http):
    read.write("a.csv.gz", gzip.compress(b"path,n\na.jpg,1\n"))
    assert read(f"{http.url}/a.csv.gz").rows == [("a.jpg", 1)]


def test_a_generator_may_reuse_its_dict(read):
    def records():
        record = {}
        for record["n"] in range(3):
            yield record

    assert read(records()).rows == [(0,), (1,), (2,)]


def test_a_key_follows_the_content_and_the_options(read):
    def keys(source, **options):
        return [key_of(piece) for piece in read(source, **options).scan.pieces]

    for make in (
        lambda n: read.write("a.csv", f"n\n{n}\n"),
        lambda n: [{"n": n}],
        lambda n: pa.table({"n": [n]}),
    ):
        assert keys(make(1)) == keys(make(1)) != keys(make(2))
        assert keys(make(1)) != keys(make(1), types="n=str")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"eos": -1}, "a token's id"),
        ({"fields": ["a", "a"]}, "'a' twice"),
        ({"fields": "a,,b"}, "needs a name"),
        ({"delimiter": ""}, "delimiter cannot be"),
        ({"header": "yes"}, "True or False"),
        ({"encoding": "rot13"}, "Unknown encoding"),
        ({"quoting": "all"}, "Unknown quoting"),
        ({"types": {"a": "date"}}, "Unknown type"),
        ({"types": "int"}, "a=int"),
        ({"on_error": "ignore"}, "Unknown on_error"),
    ],
)
def test_options_check_themselves(options, cause):
    with pytest.raises(ArgumentError, match=cause):
        InputOptions(**options)


@pytest.mark.parametrize(
    "content",
    [
        "path,n,text\na.jpg,1,x\nb.jpg,2,y\n",
        "path,n,text\na.jpg,1,x\n\nb.jpg,2,y\n",
        "path#;#n#;#text\na.jpg#;#1#;#x\nb.jpg#;#2#;#y\n",
        '{"path": "a.jpg", "n": 1, "text": "x"}\n{"path": "b.jpg", "n": 2, "text": "y"}\n',
    ],
    ids=range(4),
)
def test_a_piece_of_text_parses_only_the_fields_that_are_asked_for(read, content):
    (piece,) = read.text(content).scan.pieces
    (batch,) = piece.piece.read(["n", "text"])
    assert batch.to_pydict() == {"n": [1, 2], "text": ["x", "y"]}
