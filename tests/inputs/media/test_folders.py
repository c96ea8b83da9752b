"""What is particular to loose files."""

import pyarrow as pa

from mlindex.storage import Location
from tests.inputs.media.files import picture, warned


def test_a_folder_gives_paths_captions_labels_and_sizes(read, monkeypatch):
    cat, dog = read.write("pets/cat/a.PNG", picture(3, 2)), read.write("pets/dog/b.png", picture(4))
    read.write("pets/cat/a.txt", "\ufeffa cat,\nasleep\r\n")
    read.write("pets/cat/._a.png", "junk")
    monkeypatch.chdir(read.folder)
    result = read("pets", probe=True)
    assert result.records == [
        {"path": str(cat), "caption": "a cat,\nasleep", "label": "cat", "width": 3, "height": 2},
        {"path": str(dog), "caption": None, "label": "dog", "width": 4, "height": 2},
    ]
    assert result.scan.origins == [(f"{read.folder}/pets", "path")]
    assert read("pets/dog/*.png").records == [{"path": str(dog)}]


def test_a_folder_is_read_from_every_store(read, store):
    folder = Location.of(store.url, store.options)
    (folder / "cat/a.png").write(picture(3, 2))
    (folder / "cat/a.txt").write(b"a cat")
    (folder / "metadata.csv").write(b"file_name,n\ncat/a.png,7\n")
    result = read(store.url, storage=store.options, probe=True)
    assert result.rows == [(str(folder / "cat/a.png"), "a cat", 7, 3, 2)]


def test_an_append_to_an_earlier_releases_source_adds_no_fields(read):
    path = read.write("a.png", "")
    read.write("a.json", '{"score": 1}')
    result = read(read.folder, schema=pa.schema({"path": pa.string()}), earlier_rules=True)
    assert result.rows == [(str(path),)]
    assert "left out 1 field that the source lacks, such as 'score'" in warned(result)
