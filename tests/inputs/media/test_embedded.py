"""`media`: fields of bytes become range paths."""

import io
import random
from functools import partial

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from mlindex import build_index
from mlindex.errors import ArgumentError, ManifestError
from mlindex.storage import Location
from mlindex.wording import spelled
from tests.inputs.media.files import fetched, picture, sound, warned

RANDOM = random.Random(1)
BLOBS = [RANDOM.randbytes(RANDOM.choice([0, 1, 40, 3000, 90_000])) for _ in range(60)]
BLOBS += [None, *BLOBS[:20:3], bytes(5000), bytes(4000)]
HUB = pa.table({"image": [{"bytes": blob, "path": "x.jpg"} if blob else None for blob in BLOBS]})
TABLE = pa.table({"n": range(len(BLOBS)), "image": BLOBS, "mask": BLOBS[::-1]})


def parquet(table, compression="none", **options):
    data = io.BytesIO()
    pq.write_table(table, data, compression=compression, **options)
    return data.getvalue()


def arrow(table, new):
    data = io.BytesIO()
    with new(data, table.schema) as writer:
        writer.write_table(table, max_chunksize=9)
    return data.getvalue()


LAYOUTS = {
    "dictionary": lambda: parquet(TABLE, row_group_size=25),
    "plain": lambda: parquet(TABLE, use_dictionary=False, data_page_size=1, write_batch_size=4),
    "both": lambda: parquet(TABLE, dictionary_pagesize_limit=1, write_batch_size=8),
    "version 2": lambda: parquet(TABLE, {"n": "zstd", "image": "none"}, data_page_version="2.0"),
    "arrow file": lambda: arrow(TABLE, pa.ipc.new_file),
    "arrow stream": lambda: arrow(TABLE, pa.ipc.new_stream),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_value_is_found_where_it_lies(read, layout):
    path = read.write("a.bin", LAYOUTS[layout]())
    records = read(path, media="image,mask", piece_bytes=200_000).records
    assert records[1]["image"].startswith(f"{path}#bytes=")
    assert fetched(records) == TABLE.to_pylist()


def test_the_hubs_images_are_found_on_any_store(read, store):
    (Location.of(store.url, store.options) / "a.parquet").write(parquet(HUB[:30], row_group_size=9))
    records = read(store.url, storage=store.options, media="image").records
    found = [record["image"] for record in fetched(records, store.options)]
    assert found == [blob or None for blob in BLOBS[:30]]


def test_a_remote_file_is_read_once(read, http):
    size = read.write("a.parquet", parquet(HUB, row_group_size=25)).stat().st_size
    read(f"{http.url}/a.parquet", media="image")
    assert sum(request.sent for request in http.requests) < 1.5 * size


def test_lists_and_the_hubs_references_keep_their_shape(read):
    images = [[{"bytes": b"one", "path": None}, {"bytes": None, "path": "s3://b/c.png"}], [], None]
    result = read.text(parquet(pa.table({"images": images})), "a.parquet", media="images")
    assert [r["images"] for r in fetched(result.records)] == [[b"one", "s3://b/c.png"], [], None]


@pytest.mark.parametrize("kind", ["snappy", "table", "dicts", "stream"])
def test_what_has_no_range_is_copied(read, kind):
    def source():
        if kind == "snappy":
            return read.write("a.parquet", parquet(TABLE, "snappy"))
        return {"table": TABLE, "dicts": TABLE.to_pylist(), "stream": TABLE.to_reader()}[kind]

    with pytest.raises(ManifestError, match=r"'image' .* pass copy_media='FOLDER'"):
        read(source(), media="image")
    result = read(source(), media="image,mask", copy_media=read.folder / "copies")
    assert fetched(result.records) == TABLE.to_pylist()


def test_media_that_would_be_stored_in_the_index_is_pointed_out(read):
    table = pa.table(
        {
            "hash": [b"\1\2"],
            "jpg": [picture(format="jpeg")],
            "image": [{"bytes": b"?", "path": "a"}],
        }
    )
    path = read.write("a.parquet", parquet(table))
    assert "pass media=['jpg', 'image']" in warned(read(path))
    assert not read(path, media=["jpg", "image"]).scan.warnings
    assert not read.text(parquet(table.select(["hash"])), "b.parquet").scan.warnings


@pytest.mark.parametrize("format", ["parquet", "arrow"])
@pytest.mark.parametrize("compression", [None, "zstd"])
def test_that_advice_works_in_one_step(read, format, compression, monkeypatch):
    table, path = pa.table({"image": [picture(99, 99, "tiff")]}), read.folder / f"a.{format}"
    if format == "parquet":
        pq.write_table(table, path, compression=compression)
    else:
        options = pa.ipc.IpcWriteOptions(compression=compression)
        path.write_bytes(arrow(table, partial(pa.ipc.new_file, options=options)))
    advice = {"media": ["image"]} | ({"copy_media": "FOLDER"} if compression else {})
    assert warned(read(path)).endswith(f"pass {spelled(**advice)}")
    monkeypatch.chdir(read.folder)
    assert fetched(build_index(path, "index", **advice)) == table.to_pylist()


def test_that_advice_is_not_misled_by_first_values_that_do_not_shrink(read):
    blobs = [RANDOM.randbytes(20) for _ in range(20)] + [bytes(5000)]
    table = pa.table({"image": [{"bytes": blob, "path": "a.png"} for blob in blobs]})
    assert "copy_media" in warned(read.text(parquet(table, "zstd"), "a.parquet"))


def test_a_wrong_field_is_refused_and_an_unused_option_is_said(read):
    path = read.write("a.parquet", parquet(TABLE))
    with pytest.raises(ArgumentError, match="Did you mean 'image'"):
        read(path, media="imgae")
    with pytest.raises(ArgumentError, match=r"'n' .* holds no media"):
        read(path, media="n")
    result = read.text("image,n\na.png,1\n", "a.csv", media="image", probe=True)
    assert result.rows == [("a.png", 1)]
    assert result.notes.count("was not used") == 2


def test_values_are_probed_and_one_that_cannot_be_is_a_bad_row(read):
    table = pa.table({"data": [picture(5, 4), b"neither", None, sound(), picture(2, 1, "bmp")]})
    path = read.write("a.parquet", parquet(table, row_group_size=1))
    with pytest.raises(ManifestError, match=r"a\.parquet, row 1: its size or length"):
        read(path, media="data", probe=True, piece_bytes=1)
    result = read(path, media="data", probe=True, on_error="skip", piece_bytes=1)
    assert [(record["width"], record["duration"]) for record in result.records] == [
        *[(5, None), (None, None), (None, 0.5), (2, None)]
    ]
    assert len(result.rejects) == 1


def test_an_append_turns_the_same_fields_into_paths(read):
    paths = [read.write(f"{n}.parquet", parquet(pa.table({"image": [n.encode()]}))) for n in "ab"]
    build_index(paths[0], read.folder / "index", media="image")
    index = build_index(paths, read.folder / "index", append=True)
    assert fetched(index) == [{"image": b"a"}, {"image": b"b"}]
