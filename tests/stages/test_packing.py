import json
import random

import pyarrow as pa
import pytest

from mlindex import ArgumentError, Index, ManifestError, MlindexWarning, Source, build_index
from mlindex.engine import tasks
from mlindex.stages import pack
from tests.builder.helpers import write_parts
from tests.commands import mlindex
from tests.tokenizer import as_stored, make_tokenizer, pieces_of, saved


def documents(count, longest=40, seed=0):
    """Lists in which no token comes twice, and none is 0."""
    draw, lists, token = random.Random(seed), [], 1
    for _ in range(count):
        length = draw.randint(1, longest)
        lists.append(list(range(token, token + length)))
        token += length
    return lists


def table(lists, **more):
    return pa.table({"input_ids": lists, **more})


def flat(lists):
    return [token for one in lists for token in one]


@pytest.fixture
def small_groups(monkeypatch):
    monkeypatch.setattr(pack, "_GROUP_TOKENS", 1000)


def test_documents_are_joined_and_cut_and_the_last_record_is_padded(out):
    index = build_index(table([[1, 2], [3, 4, 5, 6, 7, 8, 9], [10], [11]]), out, pack="input_ids:4")
    assert as_stored(index) == [
        {"input_ids": [1, 2, 3, 4], "seq_lens": [2, 2]},
        {"input_ids": [5, 6, 7, 8], "seq_lens": [4]},
        {"input_ids": [9, 10, 11, 0], "seq_lens": [1, 1, 1]},
    ]


def test_whole_documents_go_where_they_fit_best_longest_first(out):
    lists = [[n] * size for n, size in enumerate([2, 5, 3, 7, 1, 6, 8], 1)]
    assert as_stored(build_index(table(lists), out, pack="input_ids:8,whole,pad=99")) == [
        {"input_ids": [2] * 5 + [3] * 3, "seq_lens": [5, 3]},
        {"input_ids": [4] * 7 + [5], "seq_lens": [7, 1]},
        {"input_ids": [1] * 2 + [6] * 6, "seq_lens": [2, 6]},
        {"input_ids": [7] * 8, "seq_lens": [8]},
    ]


@pytest.mark.parametrize("length", [1, 7, 32, 5000, 100_000])
def test_no_token_is_lost_or_moved_across_groups(out, small_groups, small_tasks, length):
    lists = [*documents(200), list(range(9000, 12_000)), [7]]
    records = list(build_index(table(lists), out, pack=f"input_ids:{length}"))
    assert flat(pieces_of(records)) == flat(lists)
    assert {len(record["input_ids"]) for record in records} == {length}
    assert all(sum(record["seq_lens"]) == length for record in records[:-1])
    firsts = {one[0] for one in lists} | {record["input_ids"][0] for record in records}
    assert {piece[0] for piece in pieces_of(records)} == firsts


def test_whole_packs_keep_every_document_and_are_nearly_full(out):
    lists = documents(4000, longest=150)
    records = list(build_index(table(lists), out, pack="input_ids:256,whole"))
    assert sorted(pieces_of(records)) == lists
    assert not any(flat(r["input_ids"][sum(r["seq_lens"]) :] for r in records))
    assert len(flat(lists)) / (256 * len(records)) > 0.99


@pytest.mark.parametrize("spec", ["input_ids:48", "input_ids:48,whole"])
@pytest.mark.parametrize("shuffle", [False, True])
def test_packs_do_not_depend_on_the_tasks(tmp_path, monkeypatch, small_groups, spec, shuffle):
    lists = documents(600)
    first = build_index(table(lists), tmp_path / "a", pack=spec, shuffle=shuffle)
    monkeypatch.setattr(tasks, "TASK_BYTES", 9000)
    monkeypatch.setattr(pack, "BLOCK_TOKENS", 150)
    glob = write_parts(tmp_path / "in", table(lists), [1, 77, 300])
    second = build_index(glob, tmp_path / "b", pack=spec, shuffle=shuffle, workers=3)
    assert list(first) == list(second)
    assert first.fingerprint == second.fingerprint
    assert sorted(flat(pieces_of(first))) == flat(lists)


def test_documents_are_shuffled_before_they_are_packed(out, tmp_path):
    lists = documents(100)
    shuffled = [r["input_ids"] for r in build_index(table(lists), tmp_path / "a", shuffle=True)]
    packed = build_index(table(lists), out, pack="input_ids:16", shuffle=True)
    assert flat(pieces_of(packed)) == flat(shuffled) != flat(lists)


@pytest.mark.parametrize(
    ("whole", "pinned"),
    [("", "42093e952fa7be5fdb3e10e37ba447d3"), (",whole", "d6589582837b8e30821f8596e18bde26")],
)
def test_the_same_documents_always_give_the_same_packs(out, whole, pinned):
    lengths = [n * n % 7 + 1 for n in range(60_000)]  # More than one group.
    lists = [[n % 251] * length for n, length in enumerate(lengths)]
    assert (
        build_index(table(lists), out, pack=f"input_ids:7{whole}", shuffle=False).fingerprint
        == pinned
    )


def test_lists_of_the_same_length_are_packed_alike_and_the_rest_is_dropped(out, tmp_path):
    rows = [
        {"id": 1, "input_ids": [1, 2], "labels": [-100, 2], "mask": [True] * 2, "tags": ["a"]},
        {"id": 2, "input_ids": [3], "labels": [3], "mask": [True], "tags": ["a", "b", "c"]},
    ]
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, rows)))
    done = mlindex("build", tmp_path / "in.jsonl", "-o", out, "--pack", "input_ids:4,pad=9")
    assert "dropped the fields id, tags" in done.err
    assert "packed 2 documents, of 3 tokens, into 1 record of 4, 75.0% full" in done.err
    assert as_stored(Index.open(out)) == [
        {
            "input_ids": [1, 2, 3, 9],
            "labels": [-100, 2, 3, 9],
            "mask": [True, True, True, False],
            "seq_lens": [2, 1],
        }
    ]


def test_columns_pick_among_the_packed_lists(out):
    both = table([[1], [2, 3]], labels=[[4], [5, 6]], mask=[[1], [1, 1]])
    for columns in ("input_ids,labels", "input_ids,labels,seq_lens"):
        index = build_index(both, out, pack="input_ids:4", columns=columns, overwrite=True)
        assert index.sources["default"].fields == ["input_ids", "labels", "seq_lens"]


BAD = [
    ("input_ids:3,whole", [7, 8, 9, 10], [1] * 4, "has 4 tokens, more than the 3 of a whole pack"),
    ("input_ids:3", [7, None], [1, 1], "has a null among its input_ids"),
    ("input_ids:3", [7, 8], [1], "has 1 labels for 2 input_ids"),
    ("input_ids:3", None, None, "has no input_ids"),
    ("input_ids:3", [7, 8], None, "has 0 labels for 2 input_ids"),
]


@pytest.mark.parametrize(("spec", "ids", "labels", "reason"), BAD)
def test_a_bad_document_stops_the_build_or_is_listed(out, spec, ids, labels, reason):
    rows = table([[1], [2], ids, [3]], labels=[[4], [5], labels, [6]])
    with pytest.raises(ManifestError, match=f"record 3 {reason}.*on_error='skip'"):
        build_index(rows, out, pack=spec, shuffle=True)
    with pytest.warns(MlindexWarning, match="rejected 1 bad row"):
        index = build_index(rows, out, pack=spec, on_error="skip")
    assert as_stored(index) == [
        {"input_ids": [1, 2, 3], "labels": [4, 5, 6], "seq_lens": [1, 1, 1]}
    ]
    (rejects,) = out.glob("rejects/*")
    assert json.loads(rejects.read_text())["reason"] == f"record 3 {reason}"


@pytest.mark.parametrize("name", ["labels", "loss_mask"])
def test_a_list_that_the_added_end_makes_one_short_stops_the_build(out, tmp_path, name):
    tokenizer = make_tokenizer()
    file, count = saved(tokenizer, tmp_path / "model"), len(tokenizer.encode("ba bi").ids)
    rows = [{"text": "ba bi", name: [1] * count}] * 3
    with pytest.raises(ManifestError, match=f"has {count} {name} for {count + 1} .*eos=none"):
        build_index(rows, out, tokenize={"text": file}, pack="input_ids:8")
    index = build_index(rows, out, tokenize={"text": f"{file},eos=none"}, pack="input_ids:8")
    assert index.sources["default"].fields == ["input_ids", name, "seq_lens"]


def test_text_under_another_key_stops_the_build_with_advice_that_works(out, tmp_path):
    rows = [{"text": "ba", "content": None}, {"text": None, "content": "bi"}]
    options = {
        "tokenize": {"text": saved(make_tokenizer(), tmp_path / "m")},
        "pack": "input_ids:99",
    }
    with pytest.raises(ManifestError, match=r"record 2 has no input_ids.*coalesce\(text, content"):
        build_index(rows, out, **options)
    index = build_index(rows, out, compute={"text": "coalesce(text, content)"}, **options)
    assert len(pieces_of(index)) == 2


def test_long_documents_can_be_cut_short_and_are_counted(out):
    rows = table([[1, 2, 3, 4, 5], [6], [7, 8, 9]], labels=[[5, 4, 3, 2, 1], [6], [9, 8, 7]])
    with pytest.raises(ManifestError, match="pack='input_ids:3,whole,truncate'"):
        build_index(rows, out, pack="input_ids:3,whole")
    with pytest.warns(MlindexWarning, match="cut 1 document short at 3 tokens"):
        index = build_index(rows, out, pack="input_ids:3,whole,truncate")
    assert pieces_of(index) == [[1, 2, 3], [6], [7, 8, 9]]
    assert pieces_of(as_stored(index), "labels") == [[5, 4, 3], [6], [9, 8, 7]]


@pytest.mark.parametrize("columns", [None, "input_ids,labels"])
def test_the_padding_of_documents_is_left_out(out, columns):
    def fixed(lists):
        return pa.array(lists, pa.list_(pa.int8(), 4))

    rows = table(
        fixed([[1, 2, 9, 9], [9, 9, 9, 3]]),
        labels=fixed([[4, 5, 9, 9], [9, 9, 9, 6]]),
        attention_mask=fixed([[1, 1, 0, 0], [0, 0, 0, 1]]),
    )
    (pack,) = build_index(rows, out, pack="input_ids:3,whole", columns=columns)
    assert (pack["input_ids"], pack["labels"], pack["seq_lens"]) == ([1, 2, 3], [4, 5, 6], [2, 1])


@pytest.mark.parametrize("spec", ["input_ids:48", "input_ids:48,whole"])
def test_each_pack_lists_the_kept_values_of_its_pieces(out, small_groups, small_tasks, spec):
    lists = documents(300)
    rows = table(lists, url=[f"page/{n}" for n in range(300)], n=range(300))
    index = build_index(rows, out, pack=f"{spec},keep=url,keep=n", shuffle=True)
    numbers = flat(pack["n"] for pack in index)
    assert flat(pack["url"] for pack in index) == [f"page/{n}" for n in numbers]
    assert all({*piece} <= {*lists[n]} for piece, n in zip(pieces_of(index), numbers, strict=True))


def test_empty_documents_are_counted_and_a_source_of_them_is_empty(out, capsys):
    index = build_index(table([[], [1], []]), out, pack="input_ids:2", progress=True)
    assert as_stored(index) == [{"input_ids": [1, 0], "seq_lens": [1]}]
    assert "2 documents had no tokens" in capsys.readouterr().err
    empty = table(pa.array([[], []], pa.list_(pa.int32())))
    with pytest.raises(ManifestError, match="no records to index"):
        build_index(empty, out, pack="input_ids:2", overwrite=True)


def test_an_append_begins_new_packs_of_the_same_lists(out):
    build_index(table([[1, 2, 3]], labels=[[1, 2, 3]], tags=[[1]]), out, pack="input_ids:2")
    index = build_index(table([[4]], labels=[[5]], tags=[[6]]), out, append=True)
    assert [record["input_ids"] for record in index] == [[1, 2], [3, 0], [4, 0]]
    assert as_stored(index)[2] == {"input_ids": [4, 0], "labels": [5, 0], "seq_lens": [1]}
    with pytest.raises(ManifestError, match="has 2 labels for 1 input_ids"):
        build_index(table([[4]], labels=[[5, 5]], tags=[[6]]), out, append=True)
    with pytest.raises(ArgumentError, match="input_ids:2"):
        build_index(table([[4]], labels=[[5]], tags=[[6]]), out, append=True, pack="input_ids:3")


def test_no_pack_joins_two_sources_splits_or_buckets(out):
    lists = documents(120)
    marks = [(f"s{n % 2}", ("train", "val")[n % 3 == 0], f"b{n % 5 // 3}") for n in range(120)]
    source, part, kind = zip(*marks, strict=True)
    rows = table(lists, source=source, part=part, kind=kind)
    options = {"source_by": "source", "split_field": "part", "bucket": "kind"}
    index = build_index(rows, out, pack="input_ids:64,whole", **options)
    found = [
        (piece, (name, split, record["__bucket__"]))
        for split in ("train", "val")
        for name, view in index.with_split(split).sources.items()
        for record in view
        for piece in pieces_of([record])
    ]
    assert sorted(found) == list(zip(lists, marks, strict=True))


def test_a_packed_index_keeps_its_marks_when_derived_and_is_not_packed_again(out, tmp_path):
    packed = build_index(table([[1, 2, 3]]), out, pack="input_ids:2")
    derived = build_index(str(out), tmp_path / "derived", shuffle=True)
    schemas = [one.sources["default"].schema for one in (packed, derived)]
    assert schemas[0].equals(schemas[1], check_metadata=True)
    with pytest.raises(ArgumentError, match="packed already"):
        build_index(str(out), tmp_path / "again", pack="input_ids:4")


def test_packs_derived_from_an_index_of_documents_replace_its_buckets(out, tmp_path):
    lists = documents(50)
    bucketed = build_index(table(lists), tmp_path / "documents", bucket="len(input_ids):10,20")
    index = build_index(bucketed.url, out, pack="input_ids:64,whole")
    assert index.sources["default"].buckets == {}
    assert sorted(pieces_of(index)) == lists


def test_lists_of_a_fixed_size_can_be_packed(out):
    rows = table(pa.array([[1, 2, 3], [4, 5, 6]], pa.list_(pa.uint8(), 3)))
    index = build_index(rows, out, pack="input_ids:4")
    assert [record["input_ids"] for record in index] == [[1, 2, 3, 4], [5, 6, 0, 0]]


@pytest.mark.parametrize(
    "spec", ["", "ids", "ids:", ":8", "ids:-1", "ids:8,all", "ids:8,pad=", "ids:8,pad=1,pad=2", 8]
)
def test_a_malformed_spec_is_refused(spec):
    with pytest.raises(ArgumentError, match="Expected pack='input_ids:2048'"):
        Source("unread.csv", pack=spec)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pack": "ids:0"}, "holds 1 to 1,048,576 tokens"),
        ({"pack": "ids:99999999999"}, "holds 1 to 1,048,576 tokens"),
        ({"pack": "input_ids:8"}, "Unknown field 'input_ids'.*needs `tokenize` first"),
        ({"pack": "text:8"}, "Only lists of whole numbers"),
        ({"pack": "ids:8,truncate"}, "ids:8,whole,truncate"),
        ({"pack": "ids:8,keep=txet"}, "Did you mean 'text'"),
        ({"pack": "ids:8,keep=ids"}, "needs text or a number"),
        ({"pack": "ids:8,pad=-1"}, "pad=-1 does not fit ids"),
        ({"pack": "ids:8", "bucket": "len(ids):auto"}, "same length"),
        ({"pack": "ids:8", "columns": "ids,text"}, "text"),
    ],
)
def test_what_cannot_be_packed_is_named(out, options, message):
    rows = pa.table({"text": ["a"], "ids": pa.array([[1]], pa.list_(pa.uint8()))})
    with pytest.raises(ArgumentError, match=message):
        build_index(rows, out, **options)
