import pyarrow as pa
import pytest

from mlindex import ManifestError, build_index, verify_index
from mlindex.builder import leaves
from mlindex.engine.pieces import read_pieces
from tests.builder.helpers import blocks, files, partitions, records, write_parts


def test_no_block_spans_two_runs_across_tasks_and_appends(out, tmp_path, small_tasks):
    glob = write_parts(tmp_path / "in", records(0, 1000), [333, 777])
    build_index(glob, out, block_rows=64)
    index = build_index(records(1000, 1200), out, append=True, block_rows=10)
    assert [row for row, _ in blocks(index)] == sorted({*range(0, 1200, 64), 333, 777, 1000})
    assert list(index) == records(0, 1200)
    (partition,) = partitions(index)
    assert partition.run_rows == 64
    assert partition.stored_bytes == sum(node.length for _, node in blocks(index))
    decoded = pa.Table.from_pylist(records(0, 1200)).nbytes
    assert partition.decoded_bytes == pytest.approx(decoded, rel=0.05)


@pytest.mark.parametrize(
    ("size", "count", "run_rows"),
    [(10, 5000, 1024), (251, 50, 1024), (252, 50, 512), (20_000, 300, 8), (300_000, 20, 1)],
)
def test_a_run_holds_at_most_256_kb(out, size, count, run_rows):
    index = build_index(pa.table({"text": ["x" * size] * count}), out)
    assert partitions(index)[0].run_rows == run_rows


@pytest.mark.parametrize("cuts", [[], [1, 15, 17, 4095], [4097]])
def test_run_length_is_judged_from_the_first_4096_records_alone(out, tmp_path, cuts):
    table = pa.table({"text": ["x" * 251] * 4096 + ["x" * 9000] * 100})
    index = build_index(write_parts(tmp_path / "in", table, cuts), out)
    assert partitions(index)[0].run_rows == 1024


@pytest.mark.parametrize("cuts", [[], [100, 4100, 4333]])
def test_runs_are_shortened_when_later_records_are_far_larger(out, tmp_path, cuts):
    texts = ["x"] * 4096 + [f"{n:060000}" for n in range(500)]
    index = build_index(
        write_parts(tmp_path / "in", pa.table({"text": texts}), cuts), out, shuffle=False
    )
    assert partitions(index)[0].run_rows == 32
    starts = [row for row, _ in blocks(index) if row >= 4096]
    assert set(range(4096, 4596, 8)) <= set(starts)
    assert len(starts) <= 500 / 8 + 5
    assert [record["text"] for record in index] == texts


def test_runs_grow_when_there_are_hundreds_of_columns(out):
    table = pa.table({f"c{n}": range(n, n + 300) for n in range(520)})
    index = build_index(table, out)
    assert partitions(index)[0].run_rows == 128
    assert [node.rows for _, node in blocks(index)] == [128, 128, 44]
    assert index[95:98] == table[95:98].to_pylist()


def test_an_append_of_larger_records_keeps_the_length_of_a_run(out):
    build_index([{"text": "x"}], out)
    index = build_index([{"text": "x" * 60_000}] * 20, out, append=True)
    assert partitions(index)[0].run_rows == 1024


def test_blocks_and_leaves_are_cut_early_when_records_grow(out, monkeypatch):
    monkeypatch.setattr(leaves, "_BLOCK_BYTES", 50_000)
    monkeypatch.setattr(leaves, "_LEAF_BYTES", 200_000)
    texts = ["x"] * 4096 + [f"{n:010000}" for n in range(100)]
    index = build_index(pa.table({"text": texts}), out)
    assert max(node.rows for row, node in blocks(index) if row >= 4096) <= 5
    assert len(files(out, "leaves/*")) >= 5
    assert [record["text"] for record in index] == texts


@pytest.mark.parametrize(("leaf_rows", "sizes"), [(35, [30, 30, 30, 10]), (4, [4] * 25)])
def test_leaves_are_arrow_files_of_at_most_leaf_rows(out, leaf_rows, sizes):
    index = build_index(records(0, 100), out, block_rows=10, leaf_rows=leaf_rows, fanout=2)
    paths = dict.fromkeys(node.path for _, node in blocks(index))
    tables = [pa.ipc.open_file((out / path).read_bytes()).read_all() for path in paths]
    assert [len(table) for table in tables] == sizes
    assert pa.concat_tables(tables).to_pylist() == list(index) == records(0, 100)
    assert partitions(index)[0].top.height >= 4
    assert verify_index(out)


def test_many_tiny_inputs_share_one_leaf_and_full_blocks(out, tmp_path):
    index = build_index(write_parts(tmp_path / "in", records(0, 1200), range(4, 1200, 4)), out)
    assert len(files(out, "leaves/*")) == 1
    assert [node.rows for _, node in blocks(index)] == [1024, 176]


def test_an_input_that_changes_between_passes_is_an_error():
    class Shrunk:
        rows = 3

        def read(self, columns):
            yield pa.record_batch({"id": [1, 2]})

    with pytest.raises(ManifestError, match="changed during the build"):
        list(read_pieces([Shrunk()]))
