"""Whatever reading skips or changes is a warning, and a tidy file gives none."""

import warnings

import pytest

from mlindex import MlindexWarning, MultiLevelBatchSampler, build_index

PETS = "path,n\na.jpg,1\nb.jpg,2\nc.jpg,3\n"


@pytest.mark.parametrize(
    ("content", "said"),
    [
        ("Pet report\n" + PETS, "skipped 1 line above the records, from 'Pet report'"),
        (PETS.replace("a.jpg", ",px\na.jpg"), "skipped a row of units"),
        (PETS + ",\n", "skipped 1 row of bare delimiters"),
        (PETS + PETS, "skipped 1 repeat of the header"),
        (PETS.replace(",", ", "), "dropped the spaces round its delimiters"),
        (PETS.replace("path", ""), "the name '' is empty, so field 1 is called 'f0'"),
        (PETS.replace(",n", ",path"), "the name 'path' is repeated"),
        ("/data/root\na.wav\nb.wav\n", "skipped 1 line above the records, from '/data/root'"),
    ],
    ids=range(8),
)
def test_a_build_in_python_warns(read, content, said):
    with pytest.warns(MlindexWarning, match=f"list.txt: .*{said}") as caught:
        build_index(read.write("list.txt", content), read.folder / "index")
    assert [warning.filename for warning in caught] == [__file__]


def test_a_sampler_that_opens_a_manifest_warns_too(read):
    with pytest.warns(MlindexWarning, match="skipped 1 row of bare delimiters"):
        MultiLevelBatchSampler(read.write("pets.csv", PETS + ",\n"), 1)


@pytest.mark.parametrize(
    "content",
    [
        PETS,
        PETS.replace("\n", ",\n"),
        'path,text\na.jpg,"x, y"\nb.jpg,"z"\nc.jpg,w\n',
        '"path","n"\n"a.jpg",1\n"b.jpg",2\n',
        'path,text\na.jpg,""\nb.jpg,x\n',
        "a cat, oil painting\n(a dog), it's late!\nwhy - and how?\n",
        "train/n01/a_1-x.jpg\ntrain/n02/b_2-y.jpg\nval/n01/c_3-z.jpg\n",
        "C:\\data\\a.jpg\nC:\\data\\b.jpg\n",
        "https://x.org/a?w=1&h=2#top\nhttps://x.org/b?w=3&h=4#top\n",
        "split=train/a.jpg\nsplit=test/b.jpg\n",
        "a.tar#bytes=0-9\na.tar#bytes=10-19\n",
        "2024-01-02T10:30:00\n2024-01-03T11:45:00\n",
        "a.jpg 0:0.9 1:0.8\nb.jpg 2:0.7\n",
        "a.jpg#0 A dog runs .\na.jpg#1 A dog sits .\n",
        "u1 flac -d a.flac |\nu2 flac -d b.flac |\n",
    ],
    ids=range(15),
)
def test_a_tidy_file_gives_no_warning(read, content):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert len(build_index(read.write("list.txt", content), read.folder / "index")) > 1
