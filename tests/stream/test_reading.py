"""What samplers request, hold and leave behind."""

import gc
import itertools
import multiprocessing
import re
import subprocess
import sys
import threading
import warnings
from collections import Counter
from unittest import mock

import pyarrow as pa
import pytest

from mlindex import (
    CorruptIndexError,
    MlindexWarning,
    MultiLevelBatchSampler,
    MultiLevelBatchSamplerMultiSource,
    ReadOptions,
    build_index,
)
from mlindex.index.arrays import POOL
from mlindex.index.tree import TreeReader
from mlindex.stream import producer
from mlindex.stream.gather import PLACE_BYTES, Pieces
from tests.commands import mlindex
from tests.indexes import write_huge_index, write_index
from tests.sampling import global_batches, on_ranks, take
from tests.servers import FileHandler, http_server
from tests.threads import ends


def our_threads():
    return {thread for thread in threading.enumerate() if thread.name.startswith("mlindex")}


def files_of(index, source):
    folder, root = index.folder, index.root
    (top,) = [p.top for s in root.sources if s.name == source for p in s.partitions]
    return {top.path, *(node.path for _, node in TreeReader(folder).blocks(top, 0, top.rows))}


def test_eight_ranks_together_read_the_index_about_once_and_list_nothing(tmp_path, http):
    write_index(tmp_path, {"a": 100_000}, run_rows=256)
    stored = sum(file.stat().st_size for file in tmp_path.rglob("*") if file.is_file())
    samplers = on_ranks(http.url, 256, 8, endless=False, read=ReadOptions(lanes=16))
    assert len(global_batches(samplers)) == 391
    assert 0.9 < sum(request.sent for request in http.requests) / stored < 1.4
    assert all(r.method == "GET" and (tmp_path / r.path).is_file() for r in http.requests)


@pytest.mark.parametrize("mix", ["batch", "rank", "record"])
def test_each_run_is_read_about_once_in_any_mix(tmp_path, mix):
    index = write_index(tmp_path, {"a": 60_000, "b": 20_000}, run_rows=64)
    sampler = on_ranks(index, 64, 2, mix=mix, read=ReadOptions(lanes=16))[1]
    take(sampler, 1024)
    assert sampler.stats()["requests"] < 1.5 * 1024 * 32 / 64


def test_a_rank_keeps_to_its_own_runs_after_the_global_batch_changes(tmp_path):
    index = write_huge_index(tmp_path, [100, 10], run_rows=256)
    state = on_ranks(index, 8 * 32, 8)[0].state_dict(step=50)
    requests = []
    for start in (None, state):
        sampler = on_ranks(index, 7 * 32, 7, start)[3]
        take(sampler, 300)
        requests.append(sampler.stats()["requests"])
    assert requests[1] < 2 * requests[0]


def test_a_source_gets_more_lanes_as_soon_as_its_share_grows(tmp_path):
    index = write_index(tmp_path, {"a": 100, "b": 20_000}, run_rows=128)
    (sampler,) = on_ranks(index, 32, 1, probabilities={0: {"a": 999, "b": 1}, 2048: {"b": 1}})
    sampler.seek(2048)
    assert min(len({r["id"] // 128 for r in batch}) for batch in take(sampler, 10)) > 24


def test_chunks_stay_small_when_an_epoch_reaches_a_source_of_large_records(tmp_path):
    sources = {
        "small": pa.table({"x": ["x"] * 50_000}),
        "large": pa.table({"x": ["x" * 50_000] * 800}),
    }
    read = ReadOptions(memory_bytes=8 << 20)
    options = {"endless": False, "shuffle": False, "record_format": "arrow", "read": read}
    sampler = MultiLevelBatchSampler(build_index(sources, tmp_path, shuffle=False), 4, **options)
    del sources
    before = POOL.bytes_allocated()
    assert max(POOL.bytes_allocated() for _ in sampler) - before < 16 << 20  # Of 40 MB.


def test_a_chunk_keeps_no_small_partition_that_the_budget_has_dropped(tmp_path):
    sources = {f"s{n}": pa.table({"x": ["x" * 250] * 4000}) for n in range(40)}
    read = ReadOptions(memory_bytes=2 << 20)
    sampler = MultiLevelBatchSamplerMultiSource(
        build_index(sources, tmp_path), 64, mix="record", read=read
    )
    before, held, copied = POOL.bytes_allocated(), [], Pieces.copied

    def watched(pieces):
        held.append(POOL.bytes_allocated() - before)
        return copied(pieces)

    with mock.patch.object(Pieces, "copied", watched), pytest.warns(MlindexWarning):
        take(sampler, 3)
    assert max(held) < 12 << 20  # Of 40 MB.


def test_large_runs_are_still_requested_side_by_side(tmp_path):
    build_index({f"s{n}": pa.table({"x": ["x" * 250] * 16_000}) for n in range(16)}, tmp_path)
    together = threading.Barrier(16, timeout=30)

    class Waiting(FileHandler):
        def do_GET(self):
            if "leaves" in self.path:
                together.wait()
            super().do_GET()

    with http_server(tmp_path, Waiting) as server:
        read = ReadOptions(retries=0)
        sampler = MultiLevelBatchSamplerMultiSource(server.url, 512, mix="record", read=read)
        assert len({record["__source__"] for record in next(iter(sampler))}) == 16


def test_a_source_of_weight_0_is_never_read(tmp_path, http):
    index = write_index(tmp_path, {"a": 500, "b": 500})
    take(MultiLevelBatchSamplerMultiSource(http.url, 8, weights={"b": 0}), 200)
    assert {request.path for request in http.requests} == {"index.json", *files_of(index, "a")}


@pytest.mark.parametrize("step", [0, 10**9])
def test_the_first_batch_of_a_trillion_records_costs_a_few_requests(tmp_path, http, step):
    write_huge_index(tmp_path, [36, 250, 250, 63])
    sampler = MultiLevelBatchSampler(http.url, 4, read=ReadOptions(lanes=4))
    batches = iter(sampler)
    sampler.seek(step)
    assert [request.path for request in http.requests] == ["index.json"]
    assert len(next(batches)) == 4
    assert Counter(r.path.partition("/")[0] for r in http.requests)["leaves"] <= 4 * 3


def test_memory_follows_the_lanes_and_not_what_has_been_read(tmp_path):
    index = write_huge_index(tmp_path, [100, 100], run_rows=128)
    sampler = MultiLevelBatchSampler(index, 128, read=ReadOptions(lanes=8))
    held = [sampler.stats()["cached_bytes"] for _, _ in zip(range(2000), sampler, strict=False)]
    assert 0 < max(held) < 320 * 128 * (21 + PLACE_BYTES)  # Five chunks, of 2,000 runs.


def test_a_small_budget_is_kept_and_changes_no_batch(tmp_path):
    index = write_index(tmp_path, {"a": 20_000}, run_rows=128, fanout=8)
    expected = take(MultiLevelBatchSampler(index, 64), 40)
    sampler = MultiLevelBatchSampler(index, 64, read=ReadOptions(memory_bytes=150_000))
    with pytest.warns(MlindexWarning, match="memory_bytes=150,000"):
        drawn = [
            (batch, sampler.stats()["cached_bytes"])
            for _, batch in zip(range(40), sampler, strict=False)
        ]
    assert [batch for batch, _ in drawn] == expected
    in_hand = 32 * 128 * 19  # The runs that are being copied from.
    assert max(held for _, held in drawn) < 150_000 + in_hand < len(index) * 19


@pytest.mark.parametrize("fanouts", [[64, 16], [61, 17]], ids=["lanes-in-step", "staggered"])
@pytest.mark.parametrize("ranks", [1, 2])
def test_the_budget_that_plan_advises_is_enough(tmp_path, fanouts, ranks):
    index, batch = write_huge_index(tmp_path, fanouts), 4096 // ranks
    job = ["--batch-size", batch, "--world-size", ranks, "--steps", 200, "--memory-bytes", 1000]
    (advised,) = re.findall(r"--memory-bytes\s+(\d+)", mlindex("plan", tmp_path, *job).err)
    read = ReadOptions(memory_bytes=int(advised))
    sampler = on_ranks(index, 4096, ranks, read=read, record_format="arrow")[-1]
    with warnings.catch_warnings(action="error"):
        take(sampler, 200)
    assert sampler.stats()["requests"] < 1.3 * (512 + 200 * 4) / ranks


def test_threads_start_at_the_first_batch_and_go_with_the_sampler(tmp_path, http):
    write_index(tmp_path, {"a": 5000})
    others = our_threads()
    gc.disable()  # Dropping the last reference must be enough.
    try:
        batches = iter(MultiLevelBatchSampler(http.url, 8))
        assert our_threads() <= others
        next(batches)
        assert len(our_threads() - others) > 1
        del batches
        for thread in our_threads() - others:
            ends(thread, 60)
        assert our_threads() <= others
    finally:
        gc.enable()


def test_an_iterator_may_be_collected_by_its_own_producer(tmp_path, monkeypatch):
    index, others = write_index(tmp_path, {"a": 5000}), our_threads()
    dropped, full_chunk, calls = threading.Event(), producer.full_chunk, itertools.count()

    def collecting(plan, pieces):
        if next(calls):
            dropped.wait(60)
            gc.collect()
        return full_chunk(plan, pieces)

    monkeypatch.setattr(producer, "full_chunk", collecting)
    gc.disable()
    try:
        cycle = [iter(MultiLevelBatchSampler(index, 8))]
        cycle.append(cycle)
        next(cycle[0])
        del cycle
        dropped.set()
        for thread in our_threads() - others:
            ends(thread, 20)
        assert our_threads() <= others
    finally:
        gc.enable()


def test_a_process_exits_cleanly_in_the_middle_of_an_iteration(tmp_path):
    write_huge_index(tmp_path, [100])
    program = (
        "import sys; sys.modules['torch'] = None\n"  # It needs no torch, either.
        "from mlindex import MultiLevelBatchSampler\n"
        "batches = iter(MultiLevelBatchSampler(sys.argv[1], 256)); next(batches)"
    )
    done = subprocess.run([sys.executable, "-c", program, tmp_path], capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_an_iterator_inherited_through_fork_goes_on(tmp_path):
    index = write_index(tmp_path, {"a": 500})
    batches = iter(MultiLevelBatchSampler(index, 8))
    next(batches)
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    expected = take(MultiLevelBatchSampler(index, 8), 50)[1:]
    child = context.Process(target=lambda: sender.send(take(batches, 49)))
    child.start()
    assert receiver.recv() == expected
    child.join()


@pytest.mark.parametrize("endless", [True, False])
@pytest.mark.parametrize("same_iterator", [True, False])
def test_a_failed_read_is_raised_and_the_run_goes_on_from_that_step(
    tmp_path, endless, same_iterator
):
    index = write_index(tmp_path, {"a": 3000}, leaf_blocks=300)
    options = {"endless": endless, "shuffle": False}
    expected = take(MultiLevelBatchSampler(index, 30, **options), 100)
    leaf = min((tmp_path / "leaves").iterdir(), key=lambda file: file.stat().st_size)
    content = leaf.read_bytes()
    leaf.write_bytes(bytes(len(content)))
    sampler = MultiLevelBatchSampler(index, 30, **options)
    batches, drawn = iter(sampler), []
    with pytest.raises(CorruptIndexError, match=leaf.name):
        drawn.extend(batches)
    assert 0 < len(drawn) == sampler.step
    leaf.write_bytes(content)
    assert drawn + take(batches if same_iterator else sampler, 100 - len(drawn)) == expected
    assert sampler.stats()["retries"] > 0
