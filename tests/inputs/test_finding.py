"""Which files a folder, a glob or braces stand for, and what is said about the others."""

import re

import pytest

from mlindex.errors import ArgumentError, ManifestError, MlindexWarning, NotFoundError
from mlindex.inputs import InputOptions, find_inputs


@pytest.fixture
def found(tmp_path):
    """Makes empty files, and gives the names that a pattern then stands for."""

    def found(pattern, *names, **options):
        for name in names:
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).touch()
        inputs = find_inputs(tmp_path / pattern, None, InputOptions(**options))
        return [one.name.removeprefix(f"{tmp_path}/") for one in inputs]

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
def test_otherwise_an_error_gives_the_glob_that_reads_them(found, others):
    archives = ["x [1]/a/0.tar.gz", "x [1]/b/1.tar.gz"]
    with pytest.raises(ManifestError) as caught:
        found("x [1]", *archives, *(f"x [1]/{name}" for name in others))
    assert found(advised(caught.value)[-1]) == archives


def test_a_glob_of_archives_and_manifests_is_refused(found):
    with pytest.raises(ManifestError, match="both archives and other files") as caught:
        found("*", "0.tar", "0.parquet", "1.tar", "1.parquet")
    assert found(*advised(caught.value)) == ["0.tar", "1.tar"]


@pytest.mark.parametrize("manifests", [["train.csv"], ["data/0.json.gz", "data/1.json.gz"]])
@pytest.mark.parametrize("pattern", ["", "**"])
def test_a_preview_beside_manifests_is_not_the_data_set(found, manifests, pattern):
    with pytest.raises(ManifestError, match=r"both media and .* media=\['png'\]") as caught:
        found(pattern, "preview.png", *manifests)
    assert found(*advised(caught.value)) == manifests
    assert found(pattern, media="png") == ["preview.png"]


def test_latents_with_captions_are_not_taken_for_manifests(read):
    for n in range(3):
        read.write(f"{n}.safetensors", "")
        read.write(f"{n}.txt", f"caption {n}")
    with pytest.raises(ManifestError, match=r"pass media=\['safetensors'\]"):
        read(read.folder)
    assert read(read.folder, media="npy,pt,safetensors").rows == [
        (f"{read.folder}/{n}.safetensors", f"caption {n}") for n in range(3)
    ]


def test_a_manifest_among_mostly_other_files_must_be_named(found):
    with pytest.raises(ManifestError, match=r"pass media=\['dcm'\]") as caught:
        found("", "a.dcm", "b.dcm", "list.csv")
    assert found(*advised(caught.value)) == ["list.csv"]
    assert found("", media="dcm") == ["a.dcm", "b.dcm"]


@pytest.mark.parametrize("others", [["meta.pkl"], ["input.txt", "meta.pkl", "prepare.py"]])
def test_a_folder_of_nanogpts_is_first_advised_as_tokens(read, others):
    for name in ("train.bin", "val.bin", *others):
        read.write(name, b"\1\0\xff\xfe")
    with pytest.raises(ManifestError, match=r"train\.bin\. [^.]* pass format='tokens:uint16'"):
        read(read.folder)
    assert read(read.folder, format="tokens:uint16").rows == [([1, 65279],)] * 2


def test_no_file_among_manifests_is_left_out_without_a_word(found):
    with pytest.warns(MlindexWarning, match=r"left out 1 file .* notes\.pdf"):
        assert found("", "a.csv", "b.csv", "notes.pdf") == ["a.csv", "b.csv"]
    with pytest.raises(ManifestError, match=r"c\.csv\.xz is compressed") as caught:
        found("", "c.csv.xz")
    assert found(*advised(caught.value)) == ["a.csv", "b.csv"]
    with pytest.warns(MlindexWarning, match="left out 2 files"):
        assert found("", "c.csv") == ["a.csv", "b.csv", "c.csv"]


def test_a_manifest_is_not_taken_for_a_licence_by_its_name(found):
    assert found("", "cars.csv", "license_plates.csv", "license.txt") == [
        "cars.csv",
        "license_plates.csv",
    ]


def test_the_advised_extensions_keep_a_video_before_its_poster(found):
    with pytest.raises(ManifestError, match=r"media=\['mp4', 'jpg'\]"):
        found("", "a.jpg", "a.mp4", "more.tar")
    assert found("", media=["mp4", "jpg"]) == found("a.*") == ["a.mp4"]


def test_a_repositorys_scripts_do_not_count_against_its_manifest(found):
    assert found("", "data/a.csv", "load.py", "NOTES.md", "config.yaml") == ["data/a.csv"]


def test_a_folder_of_mds_shards_is_named_as_such(found):
    with pytest.raises(ManifestError, match="MDS shards"):
        found("", "index.json", "shard.00000.mds.zstd")


def test_a_choice_of_media_that_matches_nothing_is_for_another_source(found):
    assert found("", "a.png", media="image") == ["a.png"]


def test_a_media_file_is_stamped_with_its_caption(read):
    read.write("a.png", "")
    (before,) = find_inputs(read.folder)
    read.write("a.txt", "a dot")
    (after,) = find_inputs(read.folder)
    assert (before.name == after.name, before.stamp == after.stamp) == (True, False)
