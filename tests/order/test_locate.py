from collections import defaultdict

import pytest

from mlindex import ReadOptions
from mlindex.order.draws import locate
from tests.indexes import write_huge_index, write_index
from tests.sampling import on_ranks, take

SIZES = {"a": 1009, "b": 300, "c": 5}
CURRICULUM = {0: {"a": 1, "c": 1}, 700: {"b": 2, "c": 1}, 1100: {"a": 1, "b": 1}}


@pytest.mark.filterwarnings("ignore:With mix=", "ignore:.*repeats records")
@pytest.mark.parametrize(
    "options",
    [
        {"probabilities": CURRICULUM},
        {"probabilities": CURRICULUM, "mix": "rank"},
        {"probabilities": CURRICULUM, "mix": "record", "read": ReadOptions(lanes=4)},
        {"endless": False, "read": ReadOptions(lanes=4)},
        {"probabilities": CURRICULUM, "mix": "record", "window": 100},
        {"probabilities": CURRICULUM, "max_passes": {"b": 3}, "window": 48},
        {"endless": False, "window": 16},
        {"endless": False, "shuffle": False, "padding": True},
        {"endless": False, "mix": "record"},
        {"max_passes": {"b": 2.5, "c": 7}},
        {"endless": False, "drop_last": True, "select_sources": ["a", "b"]},
    ],
)
def test_locating_a_row_agrees_with_drawing_every_step(tmp_path, options):
    samplers = on_ranks(write_index(tmp_path, SIZES, run_rows=16), 12, 3, **options)
    steps, seen = range(650, 1250), defaultdict(list)
    for rank, sampler in enumerate(samplers):
        sampler.seek(steps.start)
        while sampler.step < steps.stop:
            for step, batch in enumerate(take(sampler, steps.stop - (at := sampler.step)), at):
                for place, record in enumerate(batch):
                    if "__padding__" not in record:
                        seen[record["__source__"], record["id"]].append((step, rank, place))
    timeline = samplers[0]._steps.stream.timeline
    rows = [(name, row) for name, size in SIZES.items() for row in (0, size // 2, size - 1)]
    assert sum(len(seen[row]) for row in rows) > 20
    for name, row in rows:
        uses = locate(timeline, (name, None), lambda _, row=row: row, steps, 3)
        assert [use[:3] for use in uses] == sorted(seen[name, row])


def test_a_row_is_found_among_a_trillion_steps(tmp_path):
    (sampler,) = on_ranks(write_huge_index(tmp_path, [36, 250, 250, 63]), 4, 1, with_ids=True)
    uses = locate(sampler._steps.stream.timeline, ("huge", None), lambda _: 2**39, range(10**12), 1)
    assert [use.pass_number for use in uses][:3] == [0, 1, 2]
    for use in uses:
        sampler.seek(use.step)
        assert next(iter(sampler))[use.place]["__row__"] == 2**39
