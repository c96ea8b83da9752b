import sys

import pyarrow as pa
import pyarrow.compute as pc
import pytest

from mlindex import ArgumentError, ManifestError, Source, build_index
from mlindex.stages import transform as transforms
from tests.builder.helpers import records


def test_fields_are_renamed_at_once_and_a_sources_own_names_win(out):
    source = Source(records(1, 2), rename={"id": "text", "text": "id"})
    index = build_index(source, out, rename={"kind": "label", "id": "lost"})
    assert list(index) == [{"text": 1, "id": "record 1", "label": 1}]


@pytest.mark.parametrize(
    ("rename", "message"),
    [
        ({"txet": "a"}, "Did you mean 'text'"),
        ({"id": "text"}, "two fields would be called 'text'"),
        ({"id": "__row__"}, "reserved"),
        ("id=a", "must be a mapping"),
    ],
)
def test_a_renaming_that_cannot_work_is_refused(out, rename, message):
    with pytest.raises(ArgumentError, match=message):
        build_index(records(0, 2), out, rename=rename)


def test_a_function_may_add_change_and_drop_fields(out):
    def shout(batch):
        loud = pc.utf8_upper(batch["text"]).cast(pa.large_string()).dictionary_encode()
        return pa.table({"loud": loud, "id": batch["id"]})

    index = build_index(records(0, 3), out, transform=shout, exclude={"loud": ["RECORD 1"]})
    assert list(index) == [{"loud": f"RECORD {n}", "id": n} for n in (0, 2)]
    assert index.sources["default"].schema.field("loud").type == pa.string()


@pytest.mark.parametrize("derived", [False, True])
def test_a_record_is_filtered_and_stored_by_one_and_the_same_call(tmp_path, derived):
    calls = iter(range(100))

    def number(batch):
        return batch.append_column("call", pa.repeat(next(calls), len(batch)))

    rows = build_index(records(0, 9), tmp_path / "a").url if derived else records(0, 9)
    options = {"include": {"call": range(100)}, "exclude": {"id": [0]}}
    with pytest.warns(UserWarning, match="all are listed"):
        index = build_index(rows, tmp_path / "b", transform=number, **options)
    assert {record["call"] for record in index} == {next(calls) - 1}


@pytest.mark.parametrize("name", ["my_stages:double", "my_stages.py:double"])
def test_a_function_is_found_by_name_in_the_working_folder(out, tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [one for one in sys.path if one])
    code = "def double(batch): return batch.append_column('again', batch['id'])"
    (tmp_path / "my_stages.py").write_text(code)
    assert build_index(records(4, 5), out, transform=name)[0]["again"] == 4
    sys.modules.pop("my_stages", None)


def test_two_files_of_one_name_are_two_transforms(out, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    for name in "ab":
        (tmp_path / name).mkdir()
        code = f"def f(batch): return batch.append_column('{name}', batch['id'])"
        (tmp_path / name / "clean.py").write_text(code)
    index = build_index([{"id": 1}], out, transform=[f"{tmp_path}/{n}/clean.py:f" for n in "ab"])
    assert list(index) == [{"id": 1, "a": 1, "b": 1}]


def changing(batch):
    return batch.append_column("new", pa.array([None if batch["id"][0].as_py() < 2 else "a"] * 2))


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (lambda batch: batch[1:], "turned 2 records into 1.*`where`"),
        (lambda batch: batch.to_pydict(), "returned dict"),
        (lambda batch: 1 / 0, "raised ZeroDivisionError"),
        (lambda batch: batch.append_column("id", batch["id"]), "two fields of one name"),
        (lambda b: b.rename_columns([str(b["id"][0]), "a", "b"]), "fields 0, a, b, and then"),
        (changing, "must give each field one type"),
        ("no_such_module:f", "Cannot load.*ModuleNotFoundError"),
        ("os:no_such_function", "Cannot load.*AttributeError"),
        ("os", "MODULE:FUNCTION"),
    ],
)
def test_a_function_that_breaks_its_contract_is_named(out, monkeypatch, transform, message):
    monkeypatch.setattr(transforms, "_BATCH_ROWS", 2)
    monkeypatch.setattr(sys, "path", list(sys.path))
    with pytest.raises((ManifestError, ArgumentError), match=message):
        build_index(records(0, 4), out, transform=transform)
