"""Which files make one record. A folder, a tar and a zip must agree."""

import re
import uuid
import warnings
from pathlib import Path

import pyarrow as pa
import pytest

from mlindex.errors import ManifestError
from tests.inputs.media.files import fetched, tar, zipped

DOUBT = "dotted_names=True.*dotted_names=False"


class Grouped:
    """Reads files whose content is their name, unless it is given. Paths become that content."""

    def __init__(self, read, form):
        self.read, self.form, self.said = read, form, ""

    def __call__(self, files, **options):
        files = {name: name for name in files.split()} if isinstance(files, str) else files
        path = self.read.folder / f"{uuid.uuid4().hex}.{self.form}"
        if self.form == "folder":
            for name, content in files.items():
                self.read.write(path / name, content)
        else:
            path.write_bytes({"tar": tar, "zip": zipped}[self.form](sorted(files.items())))
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            result = self.read(path, **options)
        self.said = "\n".join([*(str(one.message) for one in caught), *result.scan.warnings])
        return [
            {name: text(value) for name, value in record.items() if value and name != "key"}
            for record in fetched(result.records)
        ]


def text(value):
    if isinstance(value, str) and value.startswith("/"):
        return Path(value).read_text()
    return value.decode() if isinstance(value, bytes) else value


@pytest.fixture(params=["folder", "tar", "zip"])
def grouped(request, read):
    return Grouped(read, request.param)


def paths(records):
    return [record["path"] for record in records]


@pytest.mark.parametrize("mask", ["{}.mask.png", "{}_mask.png", "{}-mask.png"])
def test_a_mask_is_a_part_of_its_pictures_record(grouped, mask):
    names = " ".join(f"{n}.jpg {mask.format(n)} {n}.txt" for n in "012")
    assert grouped(names) == [
        {"path": f"{n}.jpg", "caption": f"{n}.txt", "mask.png": mask.format(n)} for n in "012"
    ]
    assert not grouped.said


@pytest.mark.parametrize(
    "names",
    [
        "0.left.jpg 0.right.jpg 1.left.jpg 1.right.jpg",
        "0.mask.png 0.rgb.png 1.mask.png 1.rgb.png",
        "0.jpg 0.png 1.jpg 1.png",
        "0.jpg 0.mp4 1.jpg 1.mp4",
        "0.jpg 0.edges.png 1.jpg",
        "0.jpg 0_points.npy 1.jpg 1_points.npy",
        "v1.5_a.jpg v1.5_a.edges.png v1.5_b.jpg v1.5_b.edges.png",
    ],
)
def test_so_is_whatever_recurs_or_extends_a_mediums_name(grouped, names):
    records = grouped(names)
    assert len(records) == 2
    assert sorted(value for record in records for value in record.values()) == sorted(names.split())
    assert not re.search("mask|right|edges|points", " ".join(paths(records)))


@pytest.mark.parametrize(
    ("whole", "lacking"),
    [
        ("0.jpg 0.mask.png 1.jpg", "2.mask.png"),
        ("0.jpg 1.jpg", "2.mask.png"),
        ("0.jpg 0.edges.png 1.jpg", "2.edges.png"),
        ("0.jpg 0.png 1.jpg 1.png", "2.png"),
        ("0.left.jpg 0.right.jpg 1.left.jpg 1.right.jpg", "2.right.jpg"),
    ],
)
def test_a_record_that_lacks_its_picture_does_not_get_another_as_its_path(grouped, whole, lacking):
    assert grouped(f"{whole} {lacking} 2.txt") == grouped(whole)
    grouped(f"{whole} {lacking}")
    assert f"left out 1 file without media of the same name, such as {lacking}" in grouped.said


@pytest.mark.parametrize(
    ("names", "parts"),
    [
        ("x.0.jpg x.1.jpg", 1),
        ("oak.0.jpg oak.1.jpg elm.0.jpg elm.1.jpg", 2),
        ("a.jpg a.1.jpg b.jpg c.jpg", 3),
        ("a.frame1.jpg a.frame2.jpg b.frame1.jpg b.frame2.jpg", 2),
        ("a.jpg a_flip.jpg b.jpg b_flip.jpg", 2),
        ("1.jpg 1.png 2.jpg 3.jpg", 3),
    ],
)
def test_names_that_may_be_records_or_parts_stop_the_build_and_both_answers_work(
    grouped, names, parts
):
    with pytest.raises(ManifestError, match=DOUBT):
        grouped(names)
    assert sorted(paths(grouped(names, dotted_names=True))) == sorted(names.split())
    records = grouped(names, dotted_names=False)
    assert (len(records), sum(map(len, records))) == (parts, len(names.split()))


@pytest.mark.parametrize(
    "stems",
    [
        ["tune a", "tune 2.0 b", "tune c"],
        ["St. Louis", "St. Paul"],
        ["my.dog", "your.cat"],
        ["a_jpg.rf.f3a1", "a_jpg.rf.09bc", "b_jpg.rf.77aa", "c_jpg.rf.d00d"],
        ["10_left", "10_right", "11_left", "11_right"],
        ["with_mask", "without_mask"],
    ],
)
def test_a_stray_dot_or_word_costs_no_record_its_fields(grouped, stems):
    files = {f"{stem}.mp3": stem for stem in stems}
    files |= {f"{stem}.json": f'{{"genre": "{stem}"}}' for stem in stems}
    assert grouped(files) == [{"path": stem, "genre": stem} for stem in sorted(stems)]


def test_more_numbers_than_a_record_can_have_parts_are_records(grouped, monkeypatch):
    monkeypatch.setattr("mlindex.inputs.media.grouping.MAX_PARTS", 5)
    names = " ".join(f"{pet}.{n}.jpg" for pet in ("cat", "dog") for n in range(6))
    assert paths(grouped(names)) == names.split()
    with pytest.raises(ManifestError, match=r"limit of 5 fields.*dotted_names=True"):
        grouped(names, dotted_names=False)


@pytest.mark.parametrize(
    ("medium", "annotation", "field"),
    [
        ("images/train/{}.jpg", "labels/train/{}.txt", "labels.txt"),
        ("images/train/{}.jpg", "masks/train/{}.png", "masks.png"),
        ("images/{}.jpg", "masks/{}_mask.png", "masks.mask.png"),
        ("train/{}.png", "train_masks/{}.png", "masks.png"),
        ("{}.jpg", "masks/{}.png", "masks.png"),
        ("rgb/{}.png", "depth/{}.png", "depth.png"),
        ("image_2/{}.png", "label_2/{}.txt", "label.txt"),
        ("image_{}.png", "mask_{}.png", "mask.png"),
        ("{}_image.png", "{}_mask.png", "mask.png"),
        ("segmentation/img/{}.jpg", "segmentation/ann/{}.png", "ann.png"),
    ],
)
@pytest.mark.parametrize("options", [{}, {"media": "png,jpg"}])
def test_annotations_that_are_named_after_their_pictures_are_parts(
    grouped, medium, annotation, field, options
):
    names = " ".join(f"{medium.format(n)} {annotation.format(n)}" for n in "012")
    assert grouped(f"{names} {annotation.format(3)}", **options) == [
        {"path": medium.format(n), field: annotation.format(n)} for n in "012"
    ]


@pytest.mark.parametrize(
    ("medium", "others", "attached"),
    [
        ("{}_sat.jpg", "{0}_mask.png", 0),
        ("left/a_{}_left.png", "gtFine/a_{0}_gtFine_color.png gtFine/a_{0}_gtFine_ids.png", 0),
        ("{}.png", "{0}_mask_1.png {0}_mask_2.png", 0),
        ("imagesTr/{}.png", "labelsTr/{0}.png", 3),
        ("a_face/{}.jpg", "a_face_mask/{0}.jpg", 3),
        ("source/{}.png", "target/{0}.png", 3),
        ("train/LR/{}.png", "train/HR/{0}.png", 3),
    ],
)
def test_what_may_be_annotations_stops_the_build_and_both_answers_work(
    grouped, medium, others, attached
):
    names = " ".join(f"{medium.format(n)} {others.format(n)}" for n in "012")
    with pytest.raises(ManifestError, match=DOUBT):
        grouped(names)
    assert sorted(paths(grouped(names, dotted_names=True))) == sorted(names.split())
    records = grouped(names, dotted_names=False)
    assert paths(records) == [medium.format(n) for n in "012"]
    assert sum(name.endswith(("png", "jpg")) for one in records for name in one) == attached


def test_a_source_with_its_target_has_no_label(grouped):
    records = grouped("source/0.png target/0.png", dotted_names=False)
    assert records == [{"path": "source/0.png", "target.png": "target/0.png"}]


@pytest.mark.parametrize(
    "names",
    [
        "mask/0.jpg mask/1.jpg no_mask/0.jpg no_mask/1.jpg",
        "mask/0.jpg mask/1.jpg face/2.jpg face/3.jpg",
        "seg_0.wav seg_1.wav",
        "left/0.wav right/0.wav up/0.wav",
        "source/0.png source/1.png target/2.png target/3.png",
        "a_venetian_mask.jpg a_kite.jpg depth_of_field.jpg",
    ],
)
def test_a_word_for_annotations_may_be_an_ordinary_one(grouped, names):
    assert sorted(paths(grouped(names))) == sorted(names.split())


@pytest.mark.parametrize(
    ("name", "content"),
    [("7-42.trans.txt", "7-42-0 A KITE\n"), ("all.json", "{}")],
)
def test_other_annotations_are_no_records_and_the_way_to_join_them_is_said(grouped, name, content):
    clips = {f"wavs/7-42-{n}.wav": "sound" for n in range(3)}
    assert grouped(clips | {name: content, "README.md": ""}) == [{"path": "sound"}] * 3
    assert re.search(f"{name}.* `join`", grouped.said)


def test_if_most_files_would_be_left_out_the_build_stops_and_both_answers_work(grouped):
    names = "0.pt 0.txt 1.pt 1.txt preview.png"
    with pytest.raises(ManifestError, match=r"Most files .* media=\['pt'\].* media=\['png'\]"):
        grouped(names)
    assert grouped(names, media=["pt"]) == [
        {"path": f"{n}.pt", "caption": f"{n}.txt"} for n in "01"
    ]
    assert grouped(names, media=["png"]) == [{"path": "preview.png"}]
    assert not grouped.said


@pytest.mark.parametrize(
    ("folders", "labels"),
    [
        ("train val2017", [None, None]),
        ("images", [None]),
        ("test train/cat train/dog", [None, "cat", "dog"]),
        ("seg_test seg_train", [None, None]),
        ("extra other test train", ["extra", "other", None, None]),
        ("ship train", ["ship", "train"]),
        ("test/ship test/train train/ship train/train", ["ship", "train"] * 2),
    ],
)
def test_a_folder_is_a_label_unless_it_is_a_split_or_holds_everything(grouped, folders, labels):
    records = grouped(" ".join(f"{folder}/a.png" for folder in folders.split()))
    assert [record.get("label") for record in records] == labels


def test_json_gives_fields_and_if_it_is_cut_off_a_bad_row(grouped):
    files = {"0.png": "P", "0.txt": "a dot", "0.json": '{"caption": "other", "score": 2}'}
    record = {"path": "P", "caption": "a dot", "json.caption": "other", "score": 2}
    assert grouped(files) == [record]
    files |= {"1.png": "", "1.json": "{cut off"}
    with pytest.raises(ManifestError, match=r"1\.json: it is not valid JSON"):
        grouped(files)
    assert grouped(files, on_error="skip") == [record]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("metadata.csv", "file_name,n\n./x/b.png,2\nx/b.png,3\ngone.png,4\n"),
        (
            "metadata.jsonl",
            '{"file_name": "x/b.png", "n": 2}\n{"file_name": "x/b.png", "n": 3}\n'
            '{"file_name": "gone.png", "n": 4}\n',
        ),
    ],
)
def test_metadata_gives_its_columns_and_what_it_misses_is_said(grouped, name, content):
    records = grouped({"set/a.png": "A", "set/x/b.png": "B", f"set/{name}": content})
    assert records == [{"path": "A"}, {"path": "B", "n": 2}, {"path": "B", "n": 3}]
    assert re.search(r"no metadata for 1 file\n.*gone\.png", grouped.said)


@pytest.mark.parametrize(
    ("tables", "cause"),
    [
        ({"metadata.csv": "file_name,n\na.jpg,1\n"}, "names none of the media"),
        ({"metadata.csv": "a|A kite.\n"}, "no field called file_name.* `join`"),
        ({"metadata.csv": "left,right,n\na.png,b.png,1\n"}, "no field called file_name"),
    ],
)
def test_metadata_that_cannot_be_used_stops_the_build(grouped, tables, cause):
    with pytest.raises(ManifestError, match=rf"{cause}.* media=\['png'\]"):
        grouped({"a.png": "A"} | tables)
    assert grouped({"a.png": "A"} | tables, media=["png"]) == [{"path": "A"}]


def test_the_only_field_of_metadata_that_names_files_may_have_any_name(grouped):
    files = {"a.png": "A", "metadata.csv": "url,img_path,n\nhttp://x.org/1.png,a.png,1\n"}
    assert grouped(files) == [{"path": "A", "url": "http://x.org/1.png", "n": 1}]


def test_two_tables_of_metadata_do_not_repeat_a_record(grouped):
    files = {"x/a.png": "A", "x/metadata.csv": "file_name,n\na.png,1\n", "b.png": "B"}
    above = {"metadata.csv": "file_name,n\nx/a.png,2\nb.png,3\n"}
    assert grouped(files | above) == [{"path": "B", "n": 3}, {"path": "A", "n": 1}]
    files["x/metadata.jsonl"] = '{"file_name": "a.png", "n": 1}\n'
    with pytest.raises(ManifestError, match=r"only one is read.* media=\['png'\]"):
        grouped(files)
    assert grouped(files, media=["png"]) == [{"path": "B"}, {"path": "A", "n": 1}]


def test_an_append_to_an_earlier_releases_source_groups_as_that_did(grouped):
    names = "train/0.jpg train/0.mask.png train/0.txt train/x.0.jpg train/x.1.jpg"
    is_folder = grouped.form == "folder"
    fields = ["path", "caption", "label", *([] if is_folder else ["key", "mask.png", "1.jpg"])]
    schema = pa.schema(dict.fromkeys(fields, pa.string()))
    records = grouped(names, earlier_rules=True, schema=schema)
    pictures = [name for name in names.split() if not name.endswith("txt")]
    assert paths(records) == (pictures if is_folder else ["train/0.jpg", "train/x.0.jpg"])
    assert (records[0]["label"], records[0]["caption"]) == ("train", "train/0.txt")
