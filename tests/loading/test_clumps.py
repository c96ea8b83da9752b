"""Neighbours in a file are one request across batches and workers. No record depends on it."""

import contextlib
import errno
import gc
import os
import random
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import xxhash
from hypothesis import given
from hypothesis import strategies as st

from mlindex import (
    CorruptIndexError,
    Loader,
    MultiLevelBatchSampler,
    ReadOptions,
    RecordDataset,
    build_index,
)
from mlindex.loading import clumps, fetching
from mlindex.loading.clumps import Spool, room_for
from mlindex.storage.ranges import Range
from tests.loading.test_lookahead import wait_for

pytestmark = [
    pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning"),
    pytest.mark.filterwarnings("ignore:This DataLoader will create"),
]

SIZE, CLUMP, LANES, BATCH = 3000, 8, 12, 4
RECORDS = 2 * LANES * CLUMP


def picture(number):
    return random.Random(number).randbytes(SIZE)


@pytest.fixture
def index(tmp_path, http):
    """Each file holds a clump. The records are in the order of lanes that take turns."""
    records = []
    for clump in range(RECORDS // CLUMP):
        numbers = range(clump * CLUMP, (clump + 1) * CLUMP)
        (tmp_path / f"{clump}.tar").write_bytes(b"".join(map(picture, numbers)))
        for place, number in enumerate(numbers):
            checksum = xxhash.xxh3_64_intdigest(picture(number))
            part = Range(f"{http.url}/{clump}.tar", place * SIZE, SIZE, checksum)
            records.append({"n": number, "path": str(part)})
    records.sort(key=lambda r: (r["n"] // CLUMP // LANES, r["n"] % CLUMP, r["n"]))
    return build_index(records, tmp_path / "index")


def loader_of(index, transform=None, loading=None, record_format="dict", **options):
    sampler = MultiLevelBatchSampler(
        index, BATCH, shuffle=False, endless=False, record_format=record_format
    )
    dataset = RecordDataset(transform, fetch="path", **options)
    return Loader(sampler, dataset, **(loading or {}))


def numbers_in(batches):
    """The records' numbers, once each is seen to have its own picture."""
    pairs = [pair for b in batches for pair in zip(b["n"].tolist(), b["__bytes__"], strict=True)]
    assert all(content == picture(number) for number, content in pairs)
    return [number for number, _ in pairs]


def spools(process="self"):
    """The status of each that it has open."""
    found = []
    for link in Path(f"/proc/{process}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            found += [link.stat()] if "memfd:mlindex" in os.readlink(link) else []
    return found


@pytest.mark.parametrize(
    "loading",
    [
        {},
        {"num_workers": 2},
        {"num_workers": 5, "prefetch_factor": 3},
        pytest.param(
            {"num_workers": 2, "multiprocessing_context": "spawn"}, marks=pytest.mark.slow
        ),
    ],
)
def test_a_clump_is_one_request_with_any_workers(index, http, loading):
    assert numbers_in(loader_of(index, loading=loading)) == [record["n"] for record in index]
    assert sum(request.sent for request in http.requests) <= 1.05 * RECORDS * SIZE
    # Each lane's first clump may be begun before the batches that need its end have been drawn.
    later = [request.path for request in http.requests if int(request.path[:-4]) >= LANES]
    assert sorted(later) == [f"{clump}.tar" for clump in range(LANES, 2 * LANES)]
    assert len(http.requests) <= RECORDS // 4
    assert spools() == []


@pytest.mark.parametrize("workers", [0, 2])
def test_a_pass_in_order_reads_neighbours_together(index, http, tmp_path, workers):
    in_order = build_index(sorted(index, key=lambda record: record["n"]), tmp_path / "other")
    loader = loader_of(in_order, loading={"num_workers": workers}, record_format="numpy")
    assert numbers_in(loader) == list(range(RECORDS))
    assert len(http.requests) <= RECORDS // CLUMP + 1


def test_with_little_memory_reads_get_shorter(index, http):
    room, held = 30 * room_for(SIZE), []

    def watched(batches):
        for batch in batches:
            held.extend(status.st_blocks * 512 for status in spools())
            yield batch

    loader = loader_of(index, read=ReadOptions(memory_bytes=room))
    assert len(numbers_in(watched(loader))) == RECORDS
    assert 0 < max(held) <= room + 2 * BATCH * room_for(SIZE)  # Two batches are being loaded.
    assert RECORDS // CLUMP + LANES < len(http.requests) < RECORDS * 0.75


def test_a_batchs_files_are_freed_without_the_garbage_collector(index):
    gc.collect()
    gc.disable()
    try:
        numbers_in(loader_of(index))
        assert not [one for one in gc.get_objects() if type(one) is fetching._BatchFiles]
    finally:
        gc.enable()


def test_a_flipped_byte_in_a_clump_costs_only_its_record(index, tmp_path):
    data = bytearray((tmp_path / "13.tar").read_bytes())
    data[5 * SIZE + 1] ^= 1
    (tmp_path / "13.tar").write_bytes(data)
    options = {"loading": {"num_workers": 2}, "read": ReadOptions(retries=1)}
    found = numbers_in(loader_of(index, on_error="skip", **options))
    assert set(range(RECORDS)) - set(found) == {13 * CLUMP + 5}
    loader = loader_of(index, **options)
    with pytest.raises(CorruptIndexError, match=r"13\.tar"):
        numbers_in(loader)
    assert 13 * CLUMP + 5 in [record["n"] for record in index[loader.step * BATCH :][:BATCH]]


def test_ranges_of_absurd_lengths_cost_only_their_records(index, http, tmp_path):
    absurd = [{"n": -1, "path": f"{http.url}/0.tar?{n}#bytes=0-{10**18 - 2}"} for n in range(12)]
    records = [record for pair in zip(absurd, index, strict=False) for record in pair]
    mixed = build_index([*records, *index[12:]], tmp_path / "other")
    loader = loader_of(mixed, on_error="skip", read=ReadOptions(retries=0))
    assert numbers_in(loader) == [record["n"] for record in index]


def full(descriptor, data, place):
    raise OSError(errno.ENOSPC, "No space left on device")


def flipping(descriptor, data, place, pwrite=os.pwrite):
    return pwrite(descriptor, bytes([data[0] ^ 1]) + data[1:], place)


@pytest.mark.parametrize("pwrite", [full, flipping, lambda *lost: 0])
def test_what_does_not_arrive_whole_is_read_by_itself(index, http, monkeypatch, pwrite):
    monkeypatch.setattr(os, "pwrite", pwrite)
    monkeypatch.setattr(clumps, "_PATIENCE", 60 if pwrite in (full, flipping) else 0)
    assert numbers_in(loader_of(index)) == [record["n"] for record in index]
    assert len(http.requests) == RECORDS


def test_without_a_spool_each_batch_reads_its_own(index, http, monkeypatch):
    monkeypatch.setattr("mlindex.loading.clumps._memory_file", lambda: -1)
    assert len(numbers_in(loader_of(index))) == len(http.requests) == RECORDS


@pytest.mark.parametrize("loading", [{}, {"num_workers": 2, "persistent_workers": True}])
def test_a_seek_in_mid_clump_gives_the_right_records(index, loading):
    loader = loader_of(index, loading=loading)
    running = iter(loader)
    numbers_in(next(running) for _ in range(9))
    loader.seek(4)
    assert numbers_in(running) == [record["n"] for record in index[4 * BATCH :]]


def test_the_disk_cache_serves_clumps_that_are_cut_elsewhere(index, http, tmp_path):
    read = ReadOptions(cache_dir=tmp_path / "cache")
    numbers_in(loader_of(index, read=read))
    http.requests.clear()
    resumed = loader_of(index, read=read)
    resumed.seek(7)
    assert (len(numbers_in(resumed)), http.requests) == (RECORDS - 7 * BATCH, [])


@pytest.mark.slow
def test_a_killed_worker_is_an_error_and_the_loop_can_go_on(index, tmp_path):
    def dies_once(record):
        if record["n"] == 3 and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return record

    loader, batches = loader_of(index, dies_once, {"num_workers": 2}), []
    with pytest.raises(RuntimeError, match="DataLoader worker"):
        batches.extend(loader)
    assert numbers_in([*batches, *loader]) == [record["n"] for record in index]


@pytest.mark.slow
def test_nothing_outlives_a_killed_job(index, tmp_path):
    script = f"""
import multiprocessing, time
from tests.loading.test_clumps import loader_of
running = iter(loader_of({index.url!r}, loading={{"num_workers": 2}}))
[next(running) for _ in range(8)]
print(*(child.pid for child in multiprocessing.active_children()), flush=True)
time.sleep(60)
"""
    root = Path(__file__).parents[2]
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE, cwd=root) as job:
        workers = job.stdout.readline().decode().split()
        (status,) = spools(job.pid)
        job.kill()
    assert (len(workers), status.st_nlink, status.st_blocks > 0) == (2, 0, True)

    def is_gone(worker):
        with contextlib.suppress(FileNotFoundError, PermissionError):
            return not spools(worker)
        return True

    wait_for(lambda: all(map(is_gone, workers)))


def test_an_address_that_has_gone_stale_opens_no_other_file(tmp_path):
    with contextlib.closing(Spool.create()) as spool:
        address = spool.address
    with open(tmp_path / "checkpoint", "wb") as file:
        assert address.path.endswith(f"/{file.fileno()}")
        with Spool.opened(address) as found:
            assert found is None


PARTS = st.builds(
    Range, st.sampled_from("ab"), st.integers(0, 9).map((9000).__mul__), st.just(9000)
)


@given(st.lists(st.lists(PARTS, max_size=5), max_size=12), st.integers(0, 5), st.integers(0, 9))
def test_what_is_taken_was_left_by_an_earlier_batch_within_the_limit(batches, ahead, pieces):
    with contextlib.closing(Spool.create()) as spool:
        planner, waiting = clumps.ClumpPlanner(spool, pieces * room_for(9000)), {}
        for batch in batches[:ahead]:
            planner.add(batch)
        for number, batch in enumerate(batches):
            for later in batches[number + ahead :][:1]:
                planner.add(later)
            _, leave, take = planner.plan() or (None, [], {})
            assert set(take) <= {part[:3] for part in batch}
            assert all(waiting[place] == stretch for stretch, place in take.items())
            waiting = {place: part for place, part in waiting.items() if place not in take.values()}
            waiting |= {place: part[:3] for part, place in leave}
            assert len(waiting) <= pieces
            planner.release()
        assert waiting == {}
