"""What a batch of packs holds, in every record format."""

import itertools
import random
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

from mlindex import (
    ArgumentError,
    MultiLevelBatchSampler,
    MultiLevelBatchSamplerMultiSource,
    ReadOptions,
    Source,
    build_index,
)
from mlindex.index.leaf import encode_leaf
from mlindex.index.packs import real_tokens
from mlindex.index.root import PartitionMeta, SourceMeta
from mlindex.storage import Location
from tests.indexes import commit
from tests.sampling import take

FORMATS = ["dict", "arrow", "numpy", "torch"]


def rows_of(batch):
    """A batch of any format as dicts of lists."""
    if isinstance(batch, list):
        return batch
    if isinstance(batch, pa.RecordBatch):
        return batch.to_pylist()
    columns = ([getattr(v, "tolist", lambda v=v: v)() for v in c] for c in batch.values())
    return [dict(zip(batch, values, strict=True)) for values in zip(*columns, strict=True)]


def stored(tmp_path, **columns):
    """An index of one block. Lists of 6 values are packed, as in format 2."""
    fields = []
    for name, (kind, values) in columns.items():
        if name == "seq_lens":
            fields.append(pa.field(name, pa.list_(kind), metadata={"mlindex.role": "seq_lens"}))
        elif isinstance(values[0], list):
            fields.append(pa.field(name, pa.list_(kind, 6), metadata={"mlindex.role": "packed"}))
        else:
            fields.append(pa.field(name, kind))
    table = pa.table([values for _, values in columns.values()], pa.schema(fields))
    folder = Location.of(tmp_path)
    data, (node,) = encode_leaf(table.schema, table.to_batches())
    (folder / node.path).write(data)
    partition = PartitionMeta(None, node, len(table), 100, node.length, "a")
    return commit(folder, [SourceMeta("a", table.schema, (partition,))])


def one_pack(tmp_path, **more):
    ids, seq_lens = (pa.uint8(), [[5, 6, 7, 8, 9, 0]]), (pa.int32(), [[3, 2]])
    return stored(tmp_path, input_ids=ids, seq_lens=seq_lens, **more)


def first_rows(index, **options):
    return rows_of(take(MultiLevelBatchSampler(index, 1, **options), 1)[0])


@pytest.mark.parametrize("record_format", FORMATS)
@pytest.mark.parametrize(
    ("kind", "labels", "expected"),
    [
        (pa.uint16(), [5, 6, 7, 8, 9, 0], [-100, 6, 7, -100, 9, -100]),
        (pa.int64(), [-100, -100, 7, 8, 9, 0], [-100, -100, 7, -100, 9, -100]),
        (pa.int8(), [6, 7, -100, 9, -100, 0], [6, 7, -100, 9, -100, -100]),  # Shifted already.
    ],
)
def test_packs_come_as_a_causal_model_takes_them(tmp_path, record_format, kind, labels, expected):
    mask = (pa.int8(), [[1, 1, 1, 1, 1, 0]])
    index = one_pack(tmp_path, labels=(kind, [labels]), attention_mask=mask)
    assert first_rows(index, record_format=record_format) == [
        {
            "input_ids": [5, 6, 7, 8, 9, 0],
            "seq_lens": [3, 2],
            "labels": expected,
            "position_ids": [0, 1, 2, 0, 1, 0],
        }
    ]
    assert index.to_arrow()["labels"][0].as_py() == labels


def test_an_index_gives_packs_as_a_sampler_does(tmp_path):
    ones, labels = (pa.int8(), [[1, 1, 1, 1, 1, 0]]), (pa.uint16(), [[5, 6, 7, 8, 9, 0]])
    index = one_pack(tmp_path, labels=labels, attention_mask=ones)
    assert index[0]["labels"] == [-100, 6, 7, -100, 9, -100]
    assert [index[0]] == list(index) == index.__getitems__([0]) == first_rows(index)
    assert index.to_arrow()["labels"].to_pylist() == labels[1]


def test_a_mask_with_zeros_among_the_tokens_comes_only_if_it_is_named(tmp_path):
    index = one_pack(tmp_path, attention_mask=(pa.int8(), [[1, 1, 0, 1, 1, 0]]))
    with pytest.raises(ArgumentError, match="padded before they were packed"):
        first_rows(index)
    (row,) = first_rows(index, columns=["input_ids", "attention_mask"])
    assert row["attention_mask"] == [1, 1, 0, 1, 1, 0]


@pytest.mark.parametrize("record_format", FORMATS)
def test_a_stored_seed_is_never_overwritten(tmp_path, record_format):
    index = stored(tmp_path, __seed__=(pa.int64(), [7]), n=(pa.int64(), [1]))
    options = {"record_format": record_format, "mix": "record"}
    (batch,) = take(MultiLevelBatchSamplerMultiSource(index, 1, **options), 1)
    assert rows_of(batch)[0]["__seed__"] == 7
    with pytest.raises(ArgumentError, match="stores a field called __seed__"):
        first_rows(index, with_seeds=True, record_format=record_format)
    assert list(first_rows(index, with_seeds=True, columns=["n"])[0]) == ["n", "__seed__"]


def documents(count, longest, first=1):
    """Every token is different."""
    draw, tokens = random.Random(count), itertools.count(first)
    return [list(itertools.islice(tokens, draw.randint(1, longest))) for _ in range(count)]


@pytest.fixture(scope="module")
def many_runs(tmp_path_factory):
    """Two sources of some forty runs each, whose ids differ in width."""
    sources = {
        "a": pa.table({"input_ids": pa.array(documents(400, 24), pa.list_(pa.uint16()))}),
        "b": pa.table({"input_ids": pa.array(documents(401, 24, 70_000), pa.list_(pa.int32()))}),
    }
    return build_index(sources, tmp_path_factory.mktemp("packs"), pack="input_ids:16", block_rows=8)


@pytest.mark.parametrize("mix", ["batch", "record"])
@pytest.mark.parametrize("memory_bytes", [1 << 30, 20_000])
@pytest.mark.filterwarnings("ignore:The lanes need more")
def test_tokens_that_come_straight_from_their_blocks_are_those_of_dicts(
    many_runs, mix, memory_bytes
):
    def rows(record_format):
        read = ReadOptions(lanes=8, memory_bytes=memory_bytes)
        options = {"mix": mix, "with_ids": True, "with_seeds": True, "read": read}
        sampler = MultiLevelBatchSamplerMultiSource(
            many_runs, 4, record_format=record_format, **options
        )
        return list(map(rows_of, take(sampler, 400)))

    assert rows("torch") == rows("dict")


def test_a_batch_of_packs_owns_its_tokens(many_runs):
    def sampler():
        return MultiLevelBatchSampler(many_runs.sources["a"], 4, record_format="numpy")

    expected = list(map(rows_of, take(sampler(), 200)))
    for rows, batch in zip(expected, sampler(), strict=False):
        assert (rows_of(batch), batch["input_ids"].dtype) == (rows, np.uint16)
        batch["input_ids"][:] = 0


def test_tokens_are_counted_without_the_padding(tmp_path):
    ids = documents(3000, 9)
    index = build_index(
        pa.table({"input_ids": ids}), tmp_path, pack="input_ids:10,whole", block_rows=8
    )
    (source,), total = index.root.sources, sum(map(len, ids))
    assert real_tokens(index.folder, source, "len(seq_lens)") is None
    estimate = real_tokens(index.folder, replace(source, statistics=None), "len(input_ids)")
    assert real_tokens(index.folder, source, "len(input_ids)") == {None: total}
    assert estimate == {None: pytest.approx(total, rel=0.02)}


def test_shares_of_tokens_leave_the_padding_out(tmp_path):
    full, half = ([[1] * length] * 50 for length in (10, 6))
    sources = {"full": pa.table({"input_ids": full}), "half": pa.table({"input_ids": half})}
    index = build_index(sources, tmp_path, pack="input_ids:10,whole")
    shares = {"probabilities": {"full": 0.5, "half": 0.5}, "share_by": "len(input_ids)"}
    tokens = Counter()
    for (pack,) in take(MultiLevelBatchSamplerMultiSource(index, 1, **shares), 1024):
        tokens[pack["__source__"]] += sum(pack["seq_lens"])
    assert tokens["full"] == pytest.approx(tokens["half"], rel=0.01)


@pytest.mark.parametrize("record_format", FORMATS)
def test_seq_len_cuts_a_pack_into_rows_that_stand_alone(tmp_path, record_format):
    ids = [[1, 2, 3, 4], [5]]
    given = pa.table({"id": ["a", "b"], "input_ids": ids, "labels": ids})
    index = build_index(given, tmp_path, pack="input_ids:9,keep=id")
    rows = first_rows(index, seq_len=3, with_ids=True, record_format=record_format)
    assert {name: [row[name] for row in rows] for name in rows[0]} == {
        "input_ids": [[1, 2, 3], [4, 5, 0], [0, 0, 0]],
        "labels": [[-100, 2, 3], [-100] * 3, [-100] * 3],
        "position_ids": [[0, 1, 2], [0, 0, 0], [0, 1, 2]],
        "seq_lens": [[3], [1, 1], []],
        "id": [["a"], ["a", "b"], []],
        "__source__": ["default"] * 3,
        "__row__": [0] * 3,
    }


@pytest.mark.parametrize("mix", ["batch", "record"])
@pytest.mark.parametrize("record_format", ["dict", "torch"])
def test_a_step_has_the_same_tokens_at_any_length(many_runs, mix, record_format):
    def steps(**options):
        options |= {"mix": mix, "record_format": record_format, "read": ReadOptions(lanes=8)}
        batches = take(MultiLevelBatchSamplerMultiSource(many_runs, 4, **options), 200)
        return [[row["input_ids"] for row in rows_of(batch)] for batch in batches]

    whole, cut = steps(), steps(seq_len={0: 2, "101": 8, 103: 16, 150: 4})
    assert [len(rows[0]) for rows in cut] == [2] * 101 + [8] * 2 + [16] * 47 + [4] * 50
    assert [np.ravel(rows).tolist() for rows in cut] == [np.ravel(rows).tolist() for rows in whole]


@pytest.mark.parametrize(
    ("pack", "seq_len", "message"),
    [
        ("input_ids:8", 3, "must divide the length of a pack, which is 8"),
        ("input_ids:8", {0: 4, 9: 16}, "must divide"),
        ("input_ids:8", {5: 4}, "step 0"),
        ("input_ids:8", 0, "seq_len"),
        ("input_ids:8,whole", 4, "keeps whole"),
        (None, 4, "has none"),
    ],
)
def test_a_length_that_does_not_fit_is_refused_at_once(tmp_path, pack, seq_len, message):
    index = build_index(Source([{"input_ids": [1]}], pack=pack), tmp_path)
    with pytest.raises(ArgumentError, match=message):
        MultiLevelBatchSampler(index, 1, seq_len=seq_len)


def test_whole_packs_of_format_2_are_known_as_such():
    with pytest.raises(ArgumentError, match="keeps whole"):
        MultiLevelBatchSampler(
            Path(__file__).parents[1] / "fixtures/format-2-tokens/index", 1, seq_len=4
        )


@pytest.mark.parametrize("field", ["input_ids", "labels"])
def test_a_lone_packed_list_is_cut_alike_in_every_format(tmp_path, field):
    table = pa.table({field: documents(400, 24), "id": range(400)})
    index = build_index(table, tmp_path / "packs", pack=f"{field}:16,keep=id", block_rows=8)

    def rows(record_format):
        options = {"seq_len": 4, "with_ids": True, "read": ReadOptions(lanes=8)}
        sampler = MultiLevelBatchSampler(index, 4, record_format=record_format, **options)
        return list(map(rows_of, take(sampler, 200)))

    assert rows("numpy") == rows("dict")
