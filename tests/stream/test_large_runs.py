"""Runs that are far too large to hold, as when tiny records come before huge ones."""

import pyarrow as pa
import pytest

from mlindex import MlindexWarning, MultiLevelBatchSampler, ReadOptions
from mlindex.index.arrays import LARGE_BLOCK_POOL, POOL
from mlindex.index.lookup import Lookup
from mlindex.index.root import PartitionMeta, SourceMeta
from mlindex.index.tree import TreeWriter
from mlindex.storage import Location
from mlindex.stream import runs, stream
from tests.indexes import SCHEMA, commit, numbered, without_rows, write_blocks, write_index
from tests.sampling import on_ranks, take


def skewed_index(url, tiny_blocks, size, block_rows, large_blocks):
    """Blocks of 1,024 tiny records, and then blocks of records of `size` bytes, in runs of 1,024.

    Each kind of block is stored once, so gigabytes take no time to write.
    """
    folder = Location.of(url)
    ids = range(-block_rows, 0)
    large = pa.record_batch([list(ids), [str(n).ljust(size) for n in ids]], schema=SCHEMA)
    tiny = numbered(0, 1024, "a")
    nodes, tree = write_blocks(folder, [tiny, large]), TreeWriter(folder)
    tree.add([nodes[0]] * tiny_blocks + [nodes[1]] * large_blocks)
    nbytes = tiny.nbytes * tiny_blocks + large.nbytes * large_blocks
    partition = PartitionMeta(None, tree.finish(), 1024, nbytes, 1, "skewed")
    return commit(folder, [SourceMeta("a", SCHEMA, (partition,))])


def allocated():
    return POOL.bytes_allocated() + LARGE_BLOCK_POOL.bytes_allocated()


def rows_of(batches):
    return [[record["__row__"] for record in batch] for batch in batches]


@pytest.mark.parametrize("tiny_blocks", [4, 40], ids=["whole", "in-runs"])
def test_records_of_over_2_gib_a_run_come_in_the_usual_order(tmp_path, tiny_blocks):
    index = skewed_index(tmp_path / "skewed", tiny_blocks, 2_200_000, 2, 1024)
    usual = write_index(tmp_path / "usual", {"a": len(index)}, run_rows=1024)
    batches = take(MultiLevelBatchSampler(index, 8, with_ids=True), 12)
    assert rows_of(batches) == rows_of(take(MultiLevelBatchSampler(usual, 8, with_ids=True), 12))
    records = [record for batch in batches for record in batch]
    assert any(len(record["text"]) == 2_200_000 for record in records)
    expected = index.take([record["__row__"] for record in records])
    assert [{"id": r["id"], "text": r["text"]} for r in records] == expected


def test_a_scan_gives_large_records_a_few_at_a_time(tmp_path):
    index = skewed_index(tmp_path, 9, 1_100_000, 4, 12)
    (source,) = index.root.sources
    batches = Lookup(index.folder).scan(source.schema, source.partitions[0])
    assert [len(batch) for batch in batches] == [8192, 1028] + [4] * 11


@pytest.mark.parametrize(
    ("tiny_blocks", "options"),
    [(4, {}), (100_000, {"shuffle": False})],
    ids=["many-large", "rare-large"],
)
def test_memory_bytes_holds_with_records_of_250_kb(tmp_path, tiny_blocks, options):
    index = skewed_index(tmp_path, tiny_blocks, 250_000, 32, 64)
    sampler = MultiLevelBatchSampler(index, 16, read=ReadOptions(memory_bytes=64 << 20), **options)
    sampler.seek(tiny_blocks * 64 - 30)
    before, most, large = allocated(), 0, 0
    for _, batch in zip(range(100), sampler, strict=False):
        most = max(most, allocated() - before)
        large += sum(record["id"] < 0 for record in batch)
    assert large > 400
    assert most < 64 << 20  # Of 512 MB.


@pytest.fixture
def nothing_fits(monkeypatch):
    """Makes every run of several blocks too large to hold."""
    for module in (runs, stream):
        monkeypatch.setattr(module, "SMALL_RUN_BYTES", 1)
    monkeypatch.setattr(runs, "_TIMES_THE_MEAN", 0)


@pytest.mark.parametrize("options", [{"mix": "record"}, {"endless": False}], ids=str)
@pytest.mark.parametrize("record_format", ["dict", "arrow"])
def test_reading_by_blocks_changes_no_batch(tmp_path, request, options, record_format):
    index = write_index(tmp_path, {"a": 701, "b": 50}, run_rows=16, block_rows=[3, 2, 3, 40])
    options = {"with_ids": True, "with_seeds": True, "record_format": record_format, **options}
    state = on_ranks(index, 12, 3, **options)[0].state_dict(step=3)
    updated = without_rows(index, {("a", None): range(0, 700, 3)})

    def drawn():
        return [take(sampler, 90) for sampler in on_ranks(updated, 12, 3, state, **options)]

    expected = drawn()
    request.getfixturevalue("nothing_fits")
    assert drawn() == expected


@pytest.mark.usefixtures("nothing_fits")
def test_blocks_are_read_once_if_they_fit_and_a_warning_says_if_they_do_not(tmp_path):
    index = write_index(tmp_path, {"a": 4096}, run_rows=256, block_rows=[64])
    sampler = MultiLevelBatchSampler(index, 8, endless=False)
    expected = list(sampler)
    assert sampler.stats()["requests"] == 64 + 1
    sampler = MultiLevelBatchSampler(index, 8, read=ReadOptions(memory_bytes=50_000))
    with pytest.warns(MlindexWarning, match="memory_bytes=50,000"):
        assert take(sampler, 40) == expected[:40]
