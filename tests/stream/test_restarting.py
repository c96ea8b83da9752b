"""What happens where one iterator ends and the next begins."""

import signal
import threading
import time

import pytest

from mlindex import MultiLevelBatchSampler, MultiLevelBatchSamplerMultiSource, ReadOptions
from mlindex.stream.producer import Producer
from tests.indexes import write_index
from tests.sampling import take


@pytest.fixture(scope="module")
def index(tmp_path_factory):
    return write_index(tmp_path_factory.mktemp("index"), {"a": 40_000, "b": 40_000}, run_rows=512)


def test_a_new_iterator_every_few_steps_does_not_read_the_runs_again(index):
    whole, pieces = (MultiLevelBatchSamplerMultiSource(index, 16) for _ in range(2))
    assert [batch for _ in range(30) for batch in take(pieces, 10)] == take(whole, 300)
    assert pieces.stats()["requests"] < 2 * whole.stats()["requests"]


def test_a_live_change_of_shares_keeps_the_cached_runs(index):
    sampler = MultiLevelBatchSamplerMultiSource(index, 16)
    batches = iter(sampler)
    take(batches, 100)
    before = sampler.stats()["requests"]
    for share in range(5):
        sampler.set_probabilities({"a": 100 + share, "b": 100})
        take(batches, 20)
    assert sampler.stats()["requests"] < 1.5 * before


def test_a_finished_epoch_keeps_nothing(index):
    sampler = MultiLevelBatchSamplerMultiSource(index, 4000, endless=False, record_format="arrow")
    take(sampler, 3)
    assert sampler.stats()["cached_bytes"] > 0
    take(sampler, len(sampler))
    assert sampler.stats()["cached_bytes"] == 0


def test_kept_runs_give_way_after_a_seek_and_cause_no_warning(tmp_path):
    index = write_index(tmp_path, {"a": 200_000}, run_rows=1024)
    read = ReadOptions(lanes=16, memory_bytes=1_100_000)  # About twice what the lanes need.
    sampler = MultiLevelBatchSampler(index, 16, read=read)
    for step in range(0, 12_000, 2000):
        sampler.seek(step)
        take(sampler, 3)
        assert sampler.stats()["cached_bytes"] < read.memory_bytes


def test_dropping_an_iterator_does_not_wait_for_its_threads(index, monkeypatch):
    """Python would ignore a Ctrl-C that came during that wait."""
    busy, dropped, waited = threading.Event(), threading.Event(), []
    chunks = Producer._chunks

    def slowly(producer, plan):
        if plan.number == 1:
            busy.set()
            waited.append(dropped.wait(30))
        return chunks(producer, plan)

    monkeypatch.setattr(Producer, "_chunks", slowly)
    batches = iter(MultiLevelBatchSamplerMultiSource(index, 16))
    next(batches)
    busy.wait(30)
    del batches
    assert not waited
    dropped.set()


@pytest.mark.parametrize("during", ["start", "close"])
def test_ctrl_c_reaches_the_loop_and_leaves_no_thread(index, monkeypatch, during):
    method, producers = getattr(Producer, during), []

    def interrupted(producer, *arguments):
        method(producer, *arguments)
        if not producers:
            producers.append(producer)
            signal.raise_signal(signal.SIGINT)

    def look():
        next(iter(sampler))
        for _ in range(3000):
            time.sleep(0.01)

    monkeypatch.setattr(Producer, during, interrupted)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    sampler = MultiLevelBatchSamplerMultiSource(index, 16)
    try:
        with pytest.raises(KeyboardInterrupt):
            look()
    finally:
        signal.signal(signal.SIGINT, previous)
    producers[0].kept.result(30)
    assert len(next(iter(sampler))) == 16
