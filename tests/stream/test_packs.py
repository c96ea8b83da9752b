"""What a batch of packs holds, in every record format."""

import itertools
import random
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest

from mlindex import (
    ArgumentError,
    MultiLevelBatchSampler,
    MultiLevelBatchSamplerMultiSource,
    ReadOptions,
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
    assert index[0]["labels"] == labels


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
    assert estimate == {None: pytest.approx(total, rel=0.02)}
