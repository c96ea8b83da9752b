import json
import math

import pyarrow as pa
import pytest

from mlindex.errors import ManifestError

COCO = {
    "info": {"year": 2017},
    "images": [{"id": 1, "file_name": "a.jpg"}],
    "annotations": [{"image_id": 1, "caption": "x"}, {"image_id": 1, "caption": "y"}],
}


def test_an_object_with_several_arrays_needs_records(read):
    path = read.write("coco.json", json.dumps(COCO))
    with pytest.raises(ManifestError, match=r"'images' .*, 'annotations' .*records='annotations'"):
        read(path)
    assert read(path, records="annotations").records == COCO["annotations"]
    with pytest.raises(ManifestError, match=r"no records under 'image'.*'images'"):
        read(path, records="image")


@pytest.mark.parametrize(
    ("document", "rows"),
    [
        ({"taxonomy": [{"id": 1}], "data": {"u": {"n": 1}}}, [("u", 1)]),
        ({"fields": [{"name": "n"}], "data": [[1], [2]]}, [(1,), (2,)]),
        ({"version": 1, "data": {"u": {"n": 1}}}, [("u", 1)]),
        ({"version": 1, "data": ["a cat"] * 101}, [("a cat",)] * 101),
    ],
)
def test_records_of_another_form_are_not_passed_over(read, document, rows):
    path = read.write("a.json", json.dumps(document))
    with pytest.raises(ManifestError, match="records='data'"):
        read(path)
    assert read(path, records="data").rows == rows


def test_records_may_be_nested_or_keyed(read):
    nested = read.write("a.json", json.dumps({"v": 1, "data": COCO}))
    assert read(nested, records="data.images").records == COCO["images"]
    keyed = read.write("b.json", '{"u1": {"n": 1}, "u2": {"n": 2}}')
    with pytest.raises(ManifestError, match=r"records='\*'"):
        read(keyed)
    assert read(keyed, records="*").records == [{"key": "u1", "n": 1}, {"key": "u2", "n": 2}]


@pytest.mark.parametrize(
    ("name", "content", "rows"),
    [
        ("lines.json", '{"a": 1}\n\n{"a": 2}', [(1,), (2,)]),
        ("lines.txt", '\ufeff{"a": 1}\r\n\ufeff{"a": 2}\r\n', [(1,), (2,)]),
        ("pretty.jsonl", '{\n "a": 1\n}\n{\n "a": 2\n}\n', [(1,), (2,)]),
        ("one.json", '{"a": 1, "b": [2]}', [(1, [2])]),
        ("one.jsonl", '{"turns": [{"a": 1}]}\n', [([{"a": 1}],)]),
        ("strings.json", '["a cat", "a dog"]', [("a cat",), ("a dog",)]),
        ("strings.jsonl", '"a cat, wet"\n"caf\\u00e9"\n', [("a cat, wet",), ("café",)]),
        ("pairs.json", '[["a.jpg", 1], ["b.jpg", 2]]', [("a.jpg", 1), ("b.jpg", 2)]),
        ("pairs.jsonl", '["a.jpg", 1]\n["b.jpg", 2]\n', [("a.jpg", 1), ("b.jpg", 2)]),
        ("infinite.jsonl", '{"a": Infinity}\n{"a": 1}\n', [(math.inf,), (1.0,)]),
        ("hollow.jsonl", '{}\n{"a": 1}\n', [(None,), (1,)]),
    ],
)
def test_the_content_tells_the_form(read, name, content, rows):
    assert read.text(content, name).rows == rows


@pytest.mark.parametrize(
    ("usual", "late", "kind"),
    [
        ("2024-01-02", "2024-01-03", pa.string()),
        (1, 2.5, pa.float64()),
        (1, 2**63 - 1, pa.int64()),
        (None, [1], pa.list_(pa.int64())),
        ({"a": 1, "b": None}, {"b": "x", "a": 2}, pa.struct({"a": pa.int64(), "b": pa.string()})),
        (2.5, 2**53 + 1, pa.json_()),
        (1, 10**20 + 1, pa.json_()),
        (1, True, pa.json_()),
        (1, "1", pa.json_()),
        ("1", 1, pa.json_()),
        ("x", ["x"], pa.json_()),
        ({"a": 1, "b": 2}, {"a": 1}, pa.json_()),
        ([{"a": 1}], [{"a": 1, "b": 2}], pa.json_()),
    ],
)
def test_a_late_value_decides_the_type_and_nothing_changes(read, usual, late, kind):
    records = [{"x": usual}] * 2000 + [{"x": late}]
    result = read.text("\n".join(map(json.dumps, records)), "a.jsonl")
    assert (result.scan.schema.types, result.records) == ([kind], records)


def test_reserved_and_empty_keys_are_renamed(read):
    result = read.text('{"__source__": "a", "": 1, "source": 2}\n', "a.jsonl")
    assert result.records == [{"source_2": "a", "f1": 1, "source": 2}]
    assert "'__source__' is reserved" in result.warnings


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ('[{"a": 1},\n{"a": 2}', "line 2: not valid JSON .*the end of the file"),
        ('[{"a": 1},\n\n{"a": }]', "line 3: not valid JSON"),
        ('[{"a": 1},\n3]', "line 2: expected an object"),
        (b'[{"a": 1},\n{"a": "\xe9"}]', "line 2: the text is not valid UTF-8"),
        ("[" * 100_000, "nested deeper"),
        ("[]", "no records"),
    ],
    ids=range(6),
)
def test_a_broken_document_is_refused_with_its_line(read, content, cause):
    with pytest.raises(ManifestError, match=cause):
        read.text(content, "a.json")
