"""The order of a source whose neighbouring records have their media side by side."""

import itertools
from collections import defaultdict
from dataclasses import replace

import pytest

from mlindex import Index
from mlindex.order.draws import locate
from tests.indexes import commit_next, without_rows, write_index
from tests.sampling import (
    assert_whole_passes,
    global_batches,
    on_ranks,
    rows_by_partition,
    take,
)

SIZES = {"a": 70_000, "b": {"x": 9000, "y": 700}}


def clumped(index):
    return commit_next(index, [replace(source, clumped=True) for source in index.root.all_sources])


@pytest.fixture(scope="module")
def index(tmp_path_factory):
    return clumped(write_index(tmp_path_factory.mktemp("clumps"), SIZES, run_rows=1024))


def lanes_of(sampler):
    (phase,) = sampler.machine.steps.stream.timeline.phases
    return [track.lanes for track in phase.tracks]


@pytest.mark.parametrize(
    ("batch", "lanes"), [(64, [896, 128, 16]), (512, [2048, 256, 128]), (4096, [4096, 2048, 1024])]
)
def test_clumped_partitions_share_more_lanes(index, batch, lanes):
    assert lanes_of(*on_ranks(index, batch, 1)) == lanes


@pytest.mark.parametrize("mix", ["batch", "record"])
@pytest.mark.slow
def test_neighbours_reach_one_rank_in_nearby_steps(index, mix):
    """A rank reads a clump of 16 records once, and keeps what is left of it for 256 steps."""
    drawn, requests = [], 0
    for sampler in on_ranks(index, 256, 8, endless=False, mix=mix, record_format="numpy"):
        read_at = defaultdict(lambda: -1000)
        for step, batch in enumerate(sampler):
            drawn += batch["text"]
            for text, row in zip(batch["text"], batch["id"], strict=True):
                if read_at[clump := (text.partition("-")[0], row // 16)] < step - 256:
                    read_at[clump], requests = step, requests + 1
    assert len({*drawn}) == 79_700
    assert len(drawn) / requests > 12


def test_each_pass_is_whole_has_its_own_order_and_is_the_same_on_any_ranks(index):
    steps = global_batches(on_ranks(index.sources["b"], 100, 1), 300)
    assert steps == global_batches(on_ranks(index.sources["b"], 100, 5), 300)
    rows = rows_by_partition(steps)
    for name, size in SIZES["b"].items():
        assert_whole_passes(rows[f"b/{name}"], [size])
    assert not {*rows["b/x"][0]} <= {*rows["b/x"][90]}


def test_a_pass_keeps_its_order_when_its_source_becomes_clumped_or_loses_records(tmp_path):
    index = write_index(tmp_path, {"a": 900})
    changes = [
        clumped,
        lambda old: old,
        lambda old: without_rows(old, {("a", None): [5]}),
        lambda old: old,
    ]
    samplers = on_ranks(index, 30, 2)
    steps = global_batches(samplers, 20)
    for change, batch in zip(changes, [30, 20, 20, 60], strict=True):
        index = change(index)
        samplers = on_ranks(Index.open(tmp_path), batch, 2, samplers[0].state_dict())
        steps += global_batches(samplers, 20)
    kept = [[row - (row > 5) for row in rows if row != 5] for rows in rows_by_partition(steps)["a"]]
    assert sum(map(len, kept)) > 3 * 899
    assert_whole_passes(kept, [899])


def test_locate_finds_a_clumped_record(index):
    (sampler,) = on_ranks(index.sources["b"], 50, 1)
    timeline, batches = sampler.machine.steps.stream.timeline, take(sampler, 400)
    uses = locate(timeline, ("b", "y"), lambda _: 77, range(400), 1)
    places = itertools.product(range(400), range(50))
    expected = [(step, n) for step, n in places if batches[step][n]["text"] == "b/y-77"]
    assert [(use.step, use.place) for use in uses] == expected != []
