"""Which files a folder, a glob or braces stand for, and what is said about the others."""

import json
import re

import pyarrow as pa
import pytest

from mlindex.errors import ArgumentError, ManifestError, MlindexWarning, NotFoundError
from mlindex.inputs import find_inputs
from tests.inputs.formats.media.files import fetched, picture, warned


@pytest.fixture
def found(tmp_path):
    """Makes empty files, and gives the names that a pattern then stands for."""

    def found(pattern, *names):
        for name in names:
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).touch()
        return [one.name.removeprefix(f"{tmp_path}/") for one in find_inputs(tmp_path / pattern)]

    return found


def advised(message):
    return re.findall(r"'(/[^']+)'", str(message))


def test_braces_expand_as_in_a_shell(found):
    names = ["08.tar", "09.tar", "10.tar", "9.tar", "a/1.tar", "b/1.tar", "c/1.tar"]
    assert found("{08..10}.tar", *names) == ["08.tar", "09.tar", "10.tar"]
    assert found("{10..9}.tar") == ["10.tar", "9.tar"]
    assert found("{c,a}/{1..1}.tar") == found("{c,a}/*.tar") == ["c/1.tar", "a/1.tar"]
    assert found("{9,10}.tar", "{9,10}.tar") == ["{9,10}.tar"]
    with pytest.raises(NotFoundError, match=r"/11\.tar does not exist"):
        found("{08..11}.tar")
    with pytest.raises(ArgumentError, match="limit of 1,000,000"):
        found("{0..99999}{0..99999999999}.tar")


def test_braces_need_no_listing(http, found):
    found("", "0.tar", "1.tar")
    names = [one.name for one in find_inputs(f"{http.url}/{{0..1}}.tar")]
    assert names == [f"{http.url}/0.tar", f"{http.url}/1.tar"]


def test_a_folders_archives_are_read_if_it_has_nothing_else(found):
    assert found("", "0.tar", "1.zip", "0_stats.json", "README.md") == ["0.tar", "1.zip"]


@pytest.mark.parametrize("others", [["0.parquet", "1.parquet"], ["a.png", "b.png"]])
def test_otherwise_a_warning_gives_the_glob_that_reads_them(found, others):
    archives = ["x [1]/a/0.tar.gz", "x [1]/b/1.tar.gz"]
    with pytest.warns(MlindexWarning, match="Left out 2 archives") as caught:
        assert len(found("x [1]", *archives, *(f"x [1]/{name}" for name in others))) == 2
    assert found(*advised(caught[0].message)) == archives


def test_a_glob_of_archives_and_manifests_is_refused(found):
    with pytest.raises(ManifestError, match="both archives and other files") as caught:
        found("*", "0.tar", "0.parquet", "1.tar", "1.parquet")
    assert found(*advised(caught.value)) == ["0.tar", "1.tar"]


@pytest.mark.parametrize("manifests", [["train.csv"], ["data/0.json.gz", "data/1.json.gz"]])
@pytest.mark.parametrize("pattern", ["", "**"])
def test_a_preview_beside_manifests_is_not_the_data_set(found, manifests, pattern):
    with pytest.raises(ManifestError, match="both manifests and media") as caught:
        found(pattern, "preview.png", *manifests)
    assert list(map(found, advised(caught.value))) == [manifests, ["preview.png"]]


def test_a_manifest_beside_more_media_is_pointed_out(found):
    with pytest.warns(MlindexWarning, match="Left out 1 manifest") as caught:
        assert found("", "a.png", "b.png", "list.txt") == ["a.png", "b.png"]
    assert found(*advised(caught[0].message)) == ["list.txt"]


def test_annotations_under_other_names_do_not_stop_a_folder(found):
    names = [f"{n}{end}" for n in range(3) for end in (".png", "_points.json")]
    with pytest.warns(MlindexWarning, match="Left out 3 manifests"):
        assert len(found("", *names)) == 3


def test_files_that_describe_one_picture_each_are_not_manifests(found):
    assert found("", "x/a.png", "boxes/a.json", "masks/a.txt", "LICENSE.txt") == ["x/a.png"]


@pytest.mark.parametrize(
    "names",
    [
        ["data/test-00000-of-00001.parquet", "data/train-00000-of-00001.parquet"],
        ["train/0.jsonl", "validation/0.jsonl"],
        ["train2017.zip", "val2017.zip"],
        ["test/cat/a.png", "train/cat/a.png"],
    ],
)
def test_splits_are_not_merged_without_a_warning(found, names, tmp_path):
    for pattern in ("", "**"):
        with pytest.warns(MlindexWarning, match="look like different splits"):
            assert found(pattern, *names) == names
    with pytest.warns(MlindexWarning, match="look like different splits"):
        find_inputs([tmp_path / name for name in names])  # As a shell passes a glob.


@pytest.mark.parametrize(
    "names",
    [
        ["test/train-0.csv", "test/train-1.csv"],
        ["ship/a.png", "train/a.png"],
        ["test_1.png", "train_1.png"],
        ["latest.csv", "trains.csv"],
    ],
)
def test_other_names_are_not_taken_for_splits(found, names):
    assert found("", *names) == names


@pytest.mark.parametrize("label", ["train", "val2017", "images"])
def test_a_label_that_is_probably_no_class_is_pointed_out(read, label):
    read.write(f"{label}/a.png", "")
    assert f"'{label}' may not be a class" in warned(read(read.folder))


@pytest.fixture
def loose(read):
    """img2dataset's folders of files."""
    for name in ("00000.parquet", "00000_stats.json"):
        read.write(f"set/{name}", "")
    for n in range(3):
        details = {"key": f"{n}", "caption": "a dot", "width": None, "score": n}
        read.write(f"set/00000/{n}.json", json.dumps(details) if n else "{cut off")
        read.write(f"set/00000/{n}.png", picture(shade=n))
        read.write(f"set/00000/{n}.txt", "a dot")
    return read.folder / "set"


def test_a_files_json_gives_fields(read, loose):
    result = read(loose, probe=True)
    assert result.records[2] == {
        "path": f"{loose}/00000/2.png",
        "caption": "a dot",
        "label": "00000",
        "key": "2",
        "score": 2,
        "width": 3,
        "height": 2,
    }
    assert result.records[0]["score"] is None
    assert "0.json: it is not valid JSON" in warned(result)


def test_an_append_to_a_source_without_those_fields_leaves_them_out(read, loose):
    schema = pa.schema(dict.fromkeys(["path", "caption", "label"], pa.string()))
    result = read(loose, schema=schema)
    assert len(result.records) == 3
    assert "left out 3 fields that the source does not have" in warned(result)


def test_loose_files_can_be_copied_into_tars(read, loose):
    records = read(loose, copy_media=read.folder / "copies").records
    assert [record["path"] for record in fetched(records)] == [picture(shade=n) for n in range(3)]
