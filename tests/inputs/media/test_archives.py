"""Tars and zips as inputs: their records, and the bytes that their paths give."""

import gzip
import json
import random
import struct
import tarfile
import zipfile
import zlib

import pyarrow as pa
import pytest
import webdataset
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from mlindex import Index, RecordDataset, build_index
from mlindex.errors import ManifestError
from mlindex.inputs.media import archives, shards, survey
from mlindex.storage import Location
from tests.inputs.media.files import fetched, picture, tar, warned, zipped

both = pytest.mark.parametrize(("pack", "name"), [(tar, "a.tar"), (zipped, "a.zip")])
PAIRS = {f"{n}.{part}": f"{part} {n} " * 100 for n in range(4) for part in ("jpg", "txt")}


@both
def test_a_keys_members_are_one_record_wherever_they_lie(read, pack, name):
    content = {
        "b.seg.png": "mask",
        "a.JPG": "first",
        "b.json": '{"score": 0.5, "key": "b", "path": "elsewhere", "id": 9007199254740993123}',
        "a.txt": "\ufeffa cat\r\n",
        "b.jpg": "second",
        "a.cls": "7\n",
        "b.npy": "",
    }
    b, a = fetched(read.text(pack(content), name).records)
    assert {field: value for field, value in a.items() if value is not None} == {
        "path": b"first",
        "key": "a",
        "caption": "a cat",
        "label": 7,
    }
    assert {field: value for field, value in b.items() if value is not None} == {
        "path": b"second",
        "key": "b",
        "seg.png": b"mask",
        "npy": b"",
        "score": 0.5,
        "json.path": "elsewhere",
        "id": 9007199254740993123,
    }


@pytest.mark.filterwarnings("ignore")  # The package leaves its file open.
@pytest.mark.parametrize("format", [tarfile.PAX_FORMAT, tarfile.GNU_FORMAT, tarfile.USTAR_FORMAT])
def test_keys_and_parts_are_those_that_webdataset_yields(read, format):
    long = "d" * 90 + "/" + "n" * (50 if format == tarfile.USTAR_FORMAT else 150)
    keys = ["./0", "v1.2/0", "é/ü", long]
    content = {
        f"{key}.{part}": f"{key}{part}" for key in keys for part in ("PNG", "a.b.npy", "txt")
    }
    path = read.write("a.tar", tar({"__meta__/x.png": "", **content}, format=format))
    samples = list(webdataset.WebDataset(str(path), shardshuffle=False))
    records = fetched(read(path).records)
    assert [sample["__key__"] for sample in samples] == keys
    assert [(r["key"], r["path"], r["a.b.npy"], r["caption"].encode()) for r in records] == [
        (s["__key__"], s["png"], s["a.b.npy"], s["txt"]) for s in samples
    ]


@settings(max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.dictionaries(
        st.tuples(st.text("ab_é #&", min_size=1, max_size=3), st.sampled_from(["png", "npy"])),
        st.binary(max_size=600) | st.just(bytes(512)),
        min_size=1,
    ),
    st.sampled_from([tar, zipped]),
)
def test_every_member_comes_back_as_it_was(read, parts, pack):
    parts = {(f"{key}0", suffix): data for (key, suffix), data in parts.items()}
    parts |= {(key, "png"): b"" for key, _ in parts if (key, "png") not in parts}
    content = {f"{key}.{suffix}": data for (key, suffix), data in parts.items()}
    records = fetched(read.text(pack(content), "a#b.tar" if pack is tar else "a.zip").records)
    assert [record["key"] for record in records] == list(dict.fromkeys(key for key, _ in parts))
    for record in records:
        own = [parts[name] for s in ("png", "npy") if (name := (record["key"], s)) in parts]
        assert [record[f] for f in ("path", "npy") if record.get(f) is not None] == own


@pytest.mark.parametrize("format", [tarfile.PAX_FORMAT, tarfile.GNU_FORMAT, tarfile.USTAR_FORMAT])
def test_simple_headers_among_others_are_read_as_tarfile_reads_them(read, format):
    names = ["a", "b", "n" * 95, "m" * 96, "d" * 120 + "/c", "é" * 40, "e", "f"]
    infos = [tarfile.TarInfo(f"{name}.png") for name in names]
    for info in infos[1::2]:
        info.mtime = 1.5  # PAX then gives it a header of its own.
    path = read.write("a.tar", tar([(info, info.name * 8) for info in infos], format=format))
    with tarfile.open(path) as archive:
        expected = [(info.name[:-4], archive.extractfile(info).read()) for info in archive]
    assert [(r["key"], r["path"]) for r in fetched(read(path).records)] == expected


def test_the_path_is_the_main_medium_unless_another_is_named(read):
    path = read.write("a.tar", tar({"a.jpg": "j", "a.depth.png": "d", "a.mp4": "v", "b.jpg": "k"}))
    assert [r["path"] for r in fetched(read(path).records)] == [b"v", b"k"]
    result = read(path, media="depth.png")
    assert fetched(result.records) == [{"path": b"d", "key": "a", "jpg": b"j", "mp4": b"v"}]
    assert "left out 1 file without media of the same name, such as b.jpg" in result.notes
    with pytest.raises(ManifestError, match=r"matches no member.* end in jpg, mp4, png"):
        read(path, media="image")


def test_records_need_no_media(read):
    content = {"a.txt": "text", "a.json": '{"n": 1}', "b.npy": "x", "b.pt": "y", "c.json": "[1]"}
    result = read.text(tar(content), "a.tar")
    assert [{k: v for k, v in r.items() if v is not None} for r in fetched(result.records)] == [
        {"key": "a", "caption": "text", "n": 1},
        {"key": "b", "npy": b"x", "pt": b"y"},
        {"key": "c", "path": b"[1]"},
    ]
    assert not result.scan.warnings


@both
def test_it_is_read_as_a_folder_is(read, pack, name):
    content = {
        "__MACOSX/pets/cat/._a.png": "junk",
        "pets/.DS_Store": "junk",
        "pets/README.md": "about",
        "pets/cat/a.png": picture(3, 2),
        "pets/cat/a.png.txt": "a cat",
        "pets/dog/my.dog.png": picture(4, 5),
        "pets/dog/my.dog.txt": "a dog",
    }
    result = read.text(pack(content), name, probe=True)
    assert [row[1:] for row in result.rows] == [
        ("pets/cat/a", "a cat", "cat", 3, 2, name),
        ("pets/dog/my.dog", "a dog", "dog", 4, 5, name),
    ]
    assert not result.scan.warnings


@both
def test_its_metadata_gives_fields_and_bad_rows(read, pack, name):
    table = "file_name,id\nx/b.wav,007\nx/b.wav,008\ngone.wav,9\nbad\n"
    path = read.write(name, pack({"s/x/b.wav": "B", "s/a.wav": "A", "s/metadata.csv": table}))
    with pytest.raises(ManifestError, match=rf"{name}/s/metadata\.csv, line 5"):
        read(path, header=True)
    result = read(path, header=True, on_error="skip", types="id=int")
    assert [(r["path"], r["id"]) for r in fetched(result.records)] == [
        *[(b"B", 7), (b"B", 8), (b"A", None)]
    ]
    assert "label" not in result.names
    assert [(bad["file"], bad["line"]) for bad in result.rejects] == [(f"{path}/s/metadata.csv", 5)]
    assert "no metadata for 1 file" in warned(result)
    assert "such as s/gone.wav" in warned(result)


def test_zips_as_other_programs_write_them(read):
    content = {"cat\\a.png": "windows", "café.png": "macos", "big.png": "x" * 999}
    data = bytearray(zipped(content, force_zip64=True))  # Its local headers are the longer ones.
    for header, flags in ((b"PK\3\4", 7), (b"PK\1\2", 9)):  # Names are UTF-8, but do not say so.
        for start in (n for n in range(len(data)) if data.startswith(header, n)):
            data[start + flags] &= ~8
    records = fetched(read.text(b"#!/bin/sh\n" + data, "a.zip").records)
    assert [(r["key"], r["path"]) for r in records] == [
        *[("cat/a", b"windows"), ("café", b"macos"), ("big", b"x" * 999)]
    ]


def test_names_in_another_encoding_stay_apart_or_are_decoded(read):
    names = [name.encode("cp1252").decode("utf-8", "surrogateescape") for name in ("é", "ü")]
    path = read.write("a.tar", tar({f"{n}.png": "" for n in names}, format=tarfile.GNU_FORMAT))
    assert [record["key"] for record in read(path).records] == ["\\xe9", "\\xfc"]
    assert [record["key"] for record in read(path, encoding="cp1252").records] == ["é", "ü"]


def test_joined_tars_and_filler_after_the_end_lose_nothing(read):
    second = tar({"b.png": "B"})[:2048] + b"left in memory" * 100
    result = read.text(tar({"a.png": "A"}) + second, "a.tar")
    assert [record["path"] for record in fetched(result.records)] == [b"A", b"B"]


def link(name, target, kind=tarfile.LNKTYPE):
    info = tarfile.TarInfo(name)
    info.type, info.linkname = kind, target
    return info, ""


def test_a_link_is_the_member_that_it_leads_to(read):
    content = [
        link("x/c.jpg", "../b.jpg", tarfile.SYMTYPE),
        *[
            ("./a.jpg", "A"),
            ("./a.txt", "a kite"),
            link("b.jpg", "./a.jpg"),
            link("b.txt", "a.txt"),
        ],
    ]
    for mode, options in (("w", {}), ("w:gz", {"copy_media": read.folder / "copies"})):
        records = fetched(read.text(tar(content, mode), "a.tar", **options).records)
        assert [(r["path"], r["caption"]) for r in records] == [
            (b"A", None),
            *[(b"A", "a kite")] * 2,
        ]


@pytest.mark.parametrize("target", ["/etc/hostname", "b.jpg"])
def test_a_link_that_leads_to_no_member_is_a_bad_row(read, target):
    content = [("a.jpg", "A"), link("b.jpg", target, tarfile.SYMTYPE)]
    with pytest.raises(ManifestError, match=r"member b\.jpg: it is a link to"):
        read.text(tar(content), "a.tar")


def test_each_archive_gives_its_name_and_pieces_of_its_own(read):
    paths = [read.write(f"n0{n}.tar", tar({f"train/{n}.jpg": ""})) for n in range(2)]
    result = read(paths)
    assert [row[1:] for row in result.rows] == [("train/0", "n00.tar"), ("train/1", "n01.tar")]
    assert result.scan.origins == [(str(path), "key") for path in paths]


def test_a_zips_true_names_are_in_its_unicode_field(read):
    def packed(*, with_field):
        stored, info = "表/1.png".encode("shift_jis"), zipfile.ZipInfo("XX/1.png")
        field = struct.pack("<BL", 1, zlib.crc32(stored)) + "表/1.png".encode()
        if with_field:
            info.extra = struct.pack("<HH", 0x7075, len(field)) + field
        return zipped([(info, "")]).replace(b"XX/1.png", stored)

    assert read.text(packed(with_field=True), "a.zip").records[0]["label"] == "表"
    plain = read.write("b.zip", packed(with_field=False))
    assert read(plain, encoding="shift_jis").records[0]["label"] == "表"
    assert read(plain).records[0]["key"].count("/") == 1  # Its second byte is a backslash's.


def test_a_tar_may_be_padded_to_a_large_record(read):
    assert len(read.text(WHOLE.ljust(20000 * 512, b"\0"), "a.tar").records) == 4
    with pytest.raises(ManifestError, match="unfinished download"):
        read.text(WHOLE[:600].ljust(20000 * 512, b"\0"), "b.tar")


@pytest.mark.parametrize("kind", [tarfile.GNUTYPE_LONGNAME, tarfile.XHDTYPE, tarfile.XGLTYPE])
@pytest.mark.parametrize(("size", "count"), [(1 << 29, 1), (1 << 18, 5)])
def test_headers_past_the_limit_are_refused_unread(read, kind, size, count):
    info = tarfile.TarInfo("x")
    info.type, info.size = kind, size
    data = (info.tobuf(tarfile.GNU_FORMAT) + bytes(min(size, 2 << 20))) * count + WHOLE
    with pytest.raises(ManifestError, match="headers take more than the limit of 1 MiB"):
        read.text(pa.compress(data, "zstd", asbytes=True), "a.tar.zst")


def test_a_tar_that_is_chosen_by_a_query_must_be_copied(read, http):
    read.write("get.tar", WHOLE)
    with pytest.raises(ManifestError, match=r"get\.tar is chosen by its URL's query.*copy_media"):
        read(f"{http.url}/get.tar?id=1")
    copied = read(f"{http.url}/get.tar?id=1", copy_media=read.folder / "copies")
    assert fetched(copied.records) == fetched(read(read.folder / "get.tar").records)


@pytest.mark.parametrize("content", [{"a.csv": "n\n1\n"}, {"a.txt": "x\ny\n"}, {"a.json": "[{}]"}])
def test_a_packed_manifest_is_not_taken_for_media(read, content):
    with pytest.raises(ManifestError, match="holds manifests and no media"):
        read.text(zipped(content), "a.zip")


@pytest.mark.parametrize(
    ("member", "content", "cause"),
    [
        ("b.json", "{oops", "not valid JSON"),
        ("b.txt", b"caf\xe9", "not valid UTF-8"),
        ("b.png", picture(), "has it twice"),
        ("b.x.jpg", "no picture", "size cannot be read"),
    ],
)
def test_a_bad_member_spoils_only_its_record(read, member, content, cause):
    path = read.write("a.tar", tar([("b.png", picture()), ("a.png", picture()), (member, content)]))
    with pytest.raises(ManifestError, match=rf"a\.tar, member {member}: .*{cause}"):
        read(path, probe=True)
    result = read(path, probe=True, on_error="skip")
    assert ([record["key"] for record in result.records], len(result.rejects)) == (["a"], 1)


def flipped(data, at):
    return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


WHOLE, STORED = tar(PAIRS), zipped(PAIRS, zipfile.ZIP_STORED)
DAMAGED = {
    "in-a-member.tar": WHOLE[:2200],
    "in-a-header.tar": WHOLE[:1700],
    "between-members.tar": WHOLE[:3072],
    "header.tar": flipped(WHOLE, 3080),
    "name.tar": flipped(WHOLE, 3072),
    "zeroed.tar": WHOLE[:1536] + bytes(1024) + WHOLE[2560:],
    "unfinished.tar": WHOLE[:2200] + bytes(5 << 20),
    "empty.tar": b"",
    "page.tar": b"<html>Not found</html>",
    "cut.tgz": gzip.compress(WHOLE)[:-4],
    "checksum.tgz": flipped(gzip.compress(WHOLE), -6),
    "cut.zip": STORED[:-30],
    "content.zip": flipped(STORED, 100),
    "deflate.zip": flipped(zipped(PAIRS), 37),
}


@pytest.mark.parametrize("name", DAMAGED)
def test_a_damaged_archive_is_refused_by_name_or_skipped_whole(read, name):
    paths = [read.write(name, DAMAGED[name]), read.write("good.tar", tar({"g.jpg": "G"}))]
    options = {"copy_media": read.folder / "copies"} if name.endswith("tgz") else {}
    with pytest.raises(ManifestError, match=f"{name}: the archive is damaged or cut off: ."):
        read(paths, **options)
    result = read(paths, on_error="skip", **options)
    assert [record["key"] for record in result.records] == ["g"]
    assert [bad["file"] for bad in result.rejects] == [str(paths[0])]


@pytest.mark.parametrize("stages", [{}, {"rename": {"key": "name"}}], ids=["inputs", "ledger"])
def test_an_append_reads_a_skipped_archive_once_it_is_mended(tmp_path, capsys, stages):
    def built(**options):
        index = build_index(tmp_path / "*.tar", tmp_path / "index", progress=True, **options)
        return len(index), capsys.readouterr().err

    (tmp_path / "good.tar").write_bytes(tar({"g.jpg": "G", "g.txt": "g"}))
    (tmp_path / "cut.tar").write_bytes(WHOLE[:1500])
    assert built(on_error="skip", **stages)[0] == 1
    count, said = built(append=True)
    assert count == 1
    assert "skipped 1 file that" in said
    assert "left out 1 damaged archive" in said
    (tmp_path / "cut.tar").write_bytes(WHOLE)
    assert built(append=True)[0] == 5
    count, said = built(append=True)
    assert count == 5
    assert "damaged archive" not in said
    (tmp_path / "cut.tar").write_bytes(WHOLE[:1500])
    with pytest.raises(ManifestError, match="has changed since it was indexed"):
        built(append=True)


def test_what_cannot_be_read_at_all_says_what_to_do(read):
    encrypted = bytearray(STORED)
    encrypted[encrypted.index(b"PK\1\2") + 8] |= 1
    with pytest.raises(ManifestError, match=r"a\.zip cannot be read: it is encrypted"):
        read.text(bytes(encrypted), "a.zip", on_error="skip")
    with pytest.raises(ManifestError, match="git lfs pull"):
        read.text("version https://git-lfs.github.com/spec/v1\n", "a.tar")


COMPRESSED = {
    "a.tar.gz": tar(PAIRS, "w:gz"),
    "a.tar": tar(PAIRS, "w:bz2"),
    "a.txz": tar(PAIRS, "w:xz"),
    "a.tar.zst": pa.compress(WHOLE, "zstd", asbytes=True),
    "a.zip": zipped(PAIRS, zipfile.ZIP_BZIP2),
}


@pytest.mark.parametrize("name", COMPRESSED)
def test_what_has_no_range_is_unpacked_if_it_is_to_be_copied(read, name, monkeypatch):
    monkeypatch.setattr(shards, "SHARD_BYTES", 4000)
    path = read.write(name, COMPRESSED[name])
    with pytest.raises(ManifestError, match="pass copy_media='FOLDER'"):
        read(path, on_error="skip")
    records = read(path, copy_media="copies").records
    path.unlink()
    assert len({record["path"].partition("#")[0] for record in records}) > 1
    assert fetched(records) == fetched(read.text(WHOLE, "plain.tar").records)


def test_a_compressed_tar_of_text_needs_no_copy(read):
    result = read.text(tar({"a.json": '{"n": 1}', "b.json": '{"n": 2}'}, "w:gz"), "a.tgz")
    assert result.rows == [("a", 1, "a.tgz"), ("b", 2, "a.tgz")]


@pytest.mark.parametrize("name", ["a.tgz", "a.zip"])
def test_a_member_that_inflates_past_the_limit_is_a_bad_row(read, name, monkeypatch):
    monkeypatch.setattr(archives, "MAX_INFLATED_BYTES", 100)
    content = {"a.png": bytes(101), "b.png": bytes(100)}
    data = tar(content, "w:gz") if name == "a.tgz" else zipped(content)
    result = read.text(data, name, on_error="skip", copy_media=read.folder / "copies")
    assert [record["key"] for record in result.records] == ["b"]
    assert "limit of 1 GiB" in result.rejects[0]["reason"]


@both
@pytest.mark.parametrize("probe", [False, True])
def test_a_member_too_large_for_memory_is_read_in_steps(read, pack, name, probe, monkeypatch):
    monkeypatch.setattr(archives, "_STEP_BYTES", 16)
    monkeypatch.setattr(archives, "IN_MEMORY_BYTES", 20)
    [record] = fetched(read.text(pack({"a.png": picture(9, 8)}), name, probe=probe).records)
    assert (record["path"], record.get("width")) == (picture(9, 8), 9 if probe else None)


def test_no_member_is_written_under_its_own_name(read):
    outside = read.folder / "outside"
    content = {f"{outside}/a.png": "A", "../../b.png": "B", f"{outside}/metadata.csv": "file,n\n"}
    content[f"{outside}/metadata.csv"] += "a.png,1\n"
    result = read.text(tar(content, "w:gz"), "a.tgz", copy_media=read.folder / "copies")
    assert [(r["path"], r["n"]) for r in fetched(result.records)] == [(b"A", 1), (b"B", None)]
    assert not outside.exists()
    assert not [*read.folder.parent.parent.glob("b.png"), *read.folder.rglob("*.png")]


def test_an_archive_with_another_name_needs_its_format(read):
    assert len(read.text(WHOLE, "shard", format="tar").records) == 4
    assert len(read.text(STORED, "shard.cbz", format="zip").records) == 4


def test_shards_on_any_store_are_filtered_bucketed_shuffled_and_appended(store, tmp_path):
    folder, options = Location.of(store.url, store.options), {"storage_options": store.options}
    for shard in range(3):
        content = {}
        for n in range(6):
            content[f"{n}.png"] = picture(*((8, 4) if n % 2 else (4, 8)), shade=10 * shard + n)
            content[f"{n}.json"] = json.dumps({"id": 10 * shard + n, "n": n})
        (folder / f"{shard:02}.tar").write(tar(content) if shard else zipped(content))
    shaping = {"where": "n < 4", "bucket": "aspect", "shuffle": True, "probe": True, **options}
    build_index(f"{store.url}/{{00..01}}.tar", tmp_path / "index", **shaping)
    build_index(store.url, tmp_path / "index", append=True, **shaping)
    index = Index.open(tmp_path / "index")
    records = RecordDataset(fetch="path", **options).__getitems__(list(index))
    assert sorted(r["id"] for r in records) == [10 * s + n for s in range(3) for n in range(4)]
    assert len({record["__bucket__"] for record in records}) == 2
    for record in records:
        assert record["__bytes__"] == picture(record["width"], record["height"], shade=record["id"])


@both
def test_an_archive_is_read_once_over_http(read, http, pack, name):
    data = pack(PAIRS | {"0.npy": random.Random(0).randbytes(100_000)})
    read.write(name, data)
    records = read(f"{http.url}/{name}").records
    assert sum(request.sent for request in http.requests) < 1.02 * len(data)
    assert [record["path"] for record in fetched(records)] == [
        PAIRS[f"{n}.jpg"].encode() for n in range(4)
    ]


@pytest.mark.slow
def test_worker_processes_give_the_same_index(tmp_path, monkeypatch):
    monkeypatch.setattr(survey, "_LONG_BYTES", 0)
    for shard in range(3):
        content = {f"{n}.jpg": bytes([shard, n]) * 300_000 for n in range(10)}
        table = {"metadata.csv": "file_name,n\n" + "".join(f"{n}.jpg,{n}\n" for n in range(10))}
        (tmp_path / f"{shard}.tar").write_bytes(tar(content | table))
    one, two = (build_index(tmp_path / "*.tar", tmp_path / f"i{n}", workers=n) for n in (1, 2))
    assert len(one) == 30
    assert list(one) == list(two)
