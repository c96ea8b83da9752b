"""Splits that paths or a field name are kept, and held-out data never becomes `train` unasked."""

import shutil
from pathlib import Path

import pytest

from mlindex import ArgumentError, Index, build_index
from tests.builder.helpers import by_split, media
from tests.commands import mlindex


def manifests(folder, *names):
    """A file for each name, whose one record's id is that name."""
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"id,n\n{name},1\n")
    return [folder / name for name in names]


@pytest.mark.parametrize(
    "names",
    [
        {"train": "train.csv", "test": "test.csv"},
        {"train": "train-00000-of-00001.csv", "validation": "validation-00000-of-00001.csv"},
        {"train": "c4-train.0.csv", "dev": "c4-dev.0.csv"},
        {"train": "split=train/part-0.csv", "test": "split=test/part-0.csv"},
        {"train": "Training/a.csv", "val": "val2017/a.csv", "test": "testing/train.csv"},
        {"train": "TrainSet.csv", "test": "testset.csv"},
        {"train": "other/train.csv", "val": "training_sets/a/val.csv"},
        {"train": "other/train/a.csv", "val": "training_sets/val/a.csv"},
        {"train": "home/dev/train.csv", "test": "mnt/test.csv"},
        {"train": "set_train/train-0.csv", "val": "set_val/train-0.csv"},
        {"train": "my-test-set/train/a.csv", "valid": "my-test-set/valid/a.csv"},
    ],
)
def test_the_names_of_files_and_folders_become_splits(out, tmp_path, names):
    files = manifests(tmp_path / "dev", *names.values())
    summary = mlindex("build", *files, "-o", out).err
    assert by_split(Index.open(out)) == {split: [name] for split, name in names.items()}
    assert "took the splits from the" in summary
    assert list(build_index(files, out, overwrite=True, splits=False).splits) == ["train"]


@pytest.mark.parametrize("kind", ["folder", "tar", "zip"])
def test_the_folders_of_media_become_splits(out, tmp_path, kind):
    names = ["train/cat/1.jpg", "test/train/2.jpg", "train/train/3.jpg", "train/cat/a test.jpg"]
    assert build_index(media(tmp_path / "in", kind, *names), out).splits == {"train": 3, "test": 1}


@pytest.mark.parametrize(
    "names",
    [
        ["test.csv"],
        ["val.csv", "test.csv"],
        ["train.csv", "extra.csv"],
        ["web-dev.csv", "art.csv"],
        ["test_pilot/a.csv", "cat/a.csv"],
        ["test/a.csv", "test/b.csv"],
    ],
)
def test_without_both_kinds_everything_is_train(out, tmp_path, names):
    assert by_split(build_index(manifests(tmp_path, *names), out)) == {"train": names}


@pytest.mark.parametrize("names", [["train.csv", "restval.csv"], ["data.csv"]])
def test_other_names_beside_a_held_out_one_stop_the_build(out, tmp_path, names):
    files = manifests(tmp_path, *names, "test.csv")
    with pytest.raises(ArgumentError, match=rf"{names[-1]} is neither.*splits=True.*splits=False"):
        build_index(files, out)
    assert by_split(build_index(files, out, splits=True)) == {"train": names, "test": ["test.csv"]}


ROWS = [{"id": n, "split": one} for n, one in enumerate(["train", "Test", "restval", "train"])]


def test_a_field_called_split_is_judged_after_the_filters(tmp_path):
    with pytest.raises(ArgumentError, match="split 'restval' is neither"):
        build_index(ROWS, tmp_path / "a")
    index = build_index(ROWS, tmp_path / "b", where="split != restval")
    assert by_split(index) == {"train": [0, 3], "test": [1]}
    assert by_split(build_index(ROWS, tmp_path / "c", where="split == Test")) == {"train": [1]}


@pytest.mark.parametrize("option", ["source_by", "bucket"])
def test_a_field_that_another_option_routes_by_is_left_alone(out, option):
    assert build_index(ROWS, out, **{option: "split"}).splits == {"train": 4}


@pytest.mark.parametrize("first", ["train.csv", "data.csv", "train/a.csv"])
@pytest.mark.parametrize("second", ["test.csv", "test/a.csv"])
def test_an_appended_file_that_is_named_as_held_out_is_held_out(out, tmp_path, first, second):
    build_index(manifests(tmp_path, first), out)
    build_index(manifests(tmp_path, second), out, append=True)
    index = build_index(manifests(tmp_path / "dev", "train-2.csv"), out, append=True)
    assert by_split(index) == {"train": [first, "train-2.csv"], "test": [second]}
    with pytest.raises(ArgumentError, match=r"monday\.csv is neither"):
        build_index(manifests(tmp_path, "monday.csv"), out, append=True)


@pytest.mark.parametrize("whole_folder", [False, True])
@pytest.mark.parametrize(
    ("train", "other", "split"),
    [
        ("train", "dev", "dev"),
        ("coco_train", "coco_val", "val"),
        ("train-clean-100", "test-clean", "test"),
    ],
)
def test_an_appended_folder_beside_train_is_held_out(
    out, tmp_path, whole_folder, train, other, split
):
    names = [f"{train}/a.csv", f"{other}/a.csv", f"{train}/2024/01/b.csv", f"{other}/2024/01/b.csv"]
    for name in names:
        files = manifests(tmp_path / "in", name)
        answer = {"splits": True} if name == names[1] and other != "dev" else {}
        if whole_folder:
            index = build_index(tmp_path / "in", out, append=True)
        else:  # By itself, a name such as `coco_val` is asked about once.
            index = build_index(files, out, append=True, **answer)
    assert by_split(index) == {"train": names[::2], split: names[1::2]}


def test_a_folder_that_only_mentions_a_split_holds_out_no_appended_file_unasked(out, tmp_path):
    build_index(manifests(tmp_path / "in", "train.csv", "test.csv"), out)
    manifests(folder := (tmp_path / "in").rename(tmp_path / "test_run"), "train-2.csv")
    assert build_index(folder / "train*", out, append=True).splits == {"train": 2, "test": 1}
    with pytest.raises(ArgumentError, match="lies in a folder that says 'test'"):
        build_index(manifests(folder, "monday.csv"), out, append=True)


def test_an_appended_test_folder_may_have_a_class_called_train(out, tmp_path):
    folder = media(
        tmp_path / "in", "folder", "train/cat/1.jpg", "test/train/2.jpg", "test/cat/3.jpg"
    )
    build_index(folder / "train", out)
    assert build_index(folder / "test", out, append=True).splits == {"train": 1, "test": 2}


def test_a_derived_source_still_knows_that_it_was_built_from_train(out, tmp_path):
    build_index(manifests(tmp_path / "in", "coco_train/a.csv"), tmp_path / "first")
    build_index(tmp_path / "first", out)
    manifests(tmp_path / "in", "coco_val/a.csv")
    assert build_index(tmp_path / "in", out, append=True).splits == {"train": 1, "val": 1}


def test_a_held_out_name_far_above_an_appended_file_is_never_pooled_unasked(out, tmp_path):
    folder, names = tmp_path / "in", ["train/x/y/a.csv", "val/x/y/a.csv"]
    build_index(manifests(folder, names[0]), out)
    with pytest.raises(ArgumentError, match="lies in a folder that says 'val'"):
        build_index(manifests(folder, names[1]), out, append=True)
    assert by_split(build_index(folder, out, append=True)) == {"train": names[:1], "val": names[1:]}


def test_data_that_moved_into_a_folder_with_a_held_out_name_is_still_train(out, tmp_path):
    manifests(tmp_path / "in", "a.csv")
    build_index(tmp_path / "in", out)
    manifests((tmp_path / "in").rename(tmp_path / "test"), "b.csv")
    assert build_index(tmp_path / "test", out, append=True).splits == {"train": 2}


def test_a_folder_that_was_always_above_the_data_says_nothing(out, tmp_path):
    build_index(manifests(tmp_path / "test", "a.csv"), out)
    assert build_index(manifests(tmp_path / "test", "b.csv"), out, append=True).splits == {
        "train": 2
    }


def test_training_data_cannot_join_held_out_data_that_became_train(out, tmp_path):
    build_index(manifests(tmp_path, "test-0.csv"), out)
    assert len(build_index(manifests(tmp_path, "test-1.csv"), out, append=True)) == 2
    with pytest.raises(ArgumentError, match="held-out files alone"):
        build_index(manifests(tmp_path, "train.csv"), out, append=True)


def test_a_source_that_pools_goes_on_pooling(out, tmp_path):
    build_index(manifests(tmp_path, "train.csv"), out, splits=False)
    assert build_index(manifests(tmp_path, "test.csv"), out, append=True).splits == {"train": 2}


def test_a_source_of_an_earlier_format_asks_before_it_takes_held_out_data(out, tmp_path):
    shutil.copytree(Path(__file__).parents[1] / "fixtures" / "format-1" / "index", out)
    (file := tmp_path / "test.jsonl").write_text('{"path": "new.png", "extra": [1]}\n')
    with pytest.raises(ArgumentError, match=r"test\.jsonl is named as held out"):
        build_index({"art": file}, out, append=True)
    assert build_index({"art": file}, out, append=True, splits=True).splits["test"] == 1


def test_deriving_keeps_the_splits_and_finds_those_of_a_field(tmp_path):
    files = manifests(tmp_path, "train.csv", "test.csv")
    split = build_index(files, tmp_path / "a")
    assert build_index(split.url, tmp_path / "b", columns="n").splits == split.splits
    assert build_index(split.url, tmp_path / "c", splits=False).splits == {"train": 2}
    apart = [build_index(file, tmp_path / f"index-{n}").url for n, file in enumerate(files)]
    with pytest.raises(ArgumentError, match="not both held out"):
        build_index(apart, tmp_path / "d")


@pytest.mark.parametrize(
    "options",
    [
        {"rename": {"path": "image"}},
        {"compute": {"path": "'x'"}},
        {"transform": lambda b: b.select(["label"])},
    ],
)
def test_the_paths_of_media_count_whatever_becomes_of_their_field(out, tmp_path, options):
    folder = media(tmp_path / "in", "folder", "train/cat/1.jpg", "val/dog/2.jpg")
    assert build_index(folder, out, **options).splits == {"train": 1, "val": 1}


CLASSES = ["bullet_train/1.jpg", "test_tube/2.jpg", "cat/3.jpg"]


@pytest.mark.parametrize("kind", ["folder", "tar"])
def test_classes_that_have_the_word_of_a_split_are_no_splits(out, tmp_path, kind):
    assert build_index(media(tmp_path / "in", kind, *CLASSES), out).splits == {"train": 3}


def test_such_classes_stay_with_the_split_that_they_lie_in(out, tmp_path):
    names = [f"{split}/{name}" for split in ("train", "val") for name in CLASSES]
    folder = media(tmp_path / "in", "folder", *names)
    build_index(folder / "train", out)
    media(folder, "folder", "train/test_tube/4.jpg", "train/cat/5.jpg")
    build_index(folder / "train", out, append=True)
    assert build_index(folder / "val", out, append=True).splits == {"train": 5, "val": 3}


@pytest.mark.parametrize(
    ("folders", "message"),
    [
        (["train_aug", "holdout_test", "extra"], "extra.* is neither"),
        (["coco_train", "test_new", "unlabeled"], "unlabeled.* is neither"),
        (["images", "test_images"], "images.* is neither"),
        (["seg_train", "seg_test", "seg_pred"], "seg_pred.* is neither"),
        (["train_a", "test_b", "extra"], "extra.* is neither"),
        (["coco_train", "test_images", "extra"], "extra.* is neither"),
    ],
)
def test_folders_that_may_well_be_splits_are_never_pooled_unasked(out, tmp_path, folders, message):
    given = media(tmp_path / "in", "folder", *(f"{name}/1.jpg" for name in folders))
    with pytest.raises(ArgumentError, match=message):
        build_index(given, out)
    assert build_index(given, out, splits=True).splits["test"] == 1
