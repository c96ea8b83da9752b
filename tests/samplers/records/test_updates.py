"""Saved states go on through updates and appends."""

import itertools
import pickle
import shutil
from collections import Counter

import pytest

from mlindex import StateError
from tests.indexes import with_rows, without_rows, write_index
from tests.sampling import global_batches, on_ranks, take, texts

pytestmark = pytest.mark.filterwarnings("ignore:The shares differ")

MIXES = ["batch", "rank", "record"]


def labelled(label, rows):
    return {f"{label}-{row}" for row in rows}


@pytest.mark.parametrize("mix", MIXES)
@pytest.mark.parametrize("rows", [100, 3000], ids=["whole", "in-runs"])
@pytest.mark.parametrize("shuffle", [True, False])
def test_a_pass_goes_on_as_it_would_have_without_the_removed_records(tmp_path, mix, rows, shuffle):
    index = write_index(tmp_path, {"a": rows})
    options = {"mix": mix, "shuffle": shuffle, "with_ids": True, "with_seeds": True}
    removed = {*range(5, rows, 7), *range(40, 64), rows - 1}
    updated = without_rows(index, {("a", None): removed})
    today, steps = list(updated), rows // 20 - 1
    for rank, old in enumerate(on_ranks(index, 20, 2, **options)):
        state = old.state_dict(step=len(take(old, 1)))
        resumed = on_ranks(updated, 20, 2, state, **options)[rank]
        for before, after in zip(take(old, steps), take(resumed, steps), strict=True):
            assert all(today[record["__row__"]]["id"] == record["id"] for record in after)
            expected = [(r["id"], r["__seed__"]) for r in before if r["id"] not in removed]
            assert [(r["id"], r["__seed__"]) for r in after if "__padding__" not in r] == expected
            assert len(after) == max(1, len(expected))


def test_the_next_pass_is_full_and_in_the_order_of_a_job_that_began_after_the_update(tmp_path):
    index = write_index(tmp_path, {"a": 400})
    updated = without_rows(index, {("a", None): range(0, 400, 4)})
    state = on_ranks(index, 10, 1)[0].state_dict(step=7)
    resumed = global_batches(on_ranks(updated, 10, 1, state), 33 + 30)
    assert resumed[33:] == global_batches(on_ranks(updated, 10, 1), 60)[30:]


@pytest.mark.parametrize("record_format", ["dict", "arrow", "numpy"])
def test_a_rank_with_nothing_gets_a_marked_record_that_was_not_removed(tmp_path, record_format):
    index = write_index(tmp_path, {"a": 400})
    updated = without_rows(index, {("a", None): range(360)})
    state = on_ranks(index, 4, 2)[0].state_dict(step=1)
    marks = Counter()
    for batch in take(on_ranks(updated, 4, 2, state, record_format=record_format)[1], 99):
        if record_format == "numpy":
            batch = [
                dict(zip(batch, row, strict=True)) for row in zip(*batch.values(), strict=True)
            ]
            assert "__padding__" in batch[0]
        records = batch.to_pylist() if record_format == "arrow" else batch
        assert min(record["id"] for record in records) >= 360
        marks[tuple(bool(record.get("__padding__")) for record in records)] += 1
    assert {(True,), (False,)} <= marks.keys() <= {(True,), (False,), (False, False)}


@pytest.mark.parametrize("mix", MIXES)
def test_an_emptied_source_leaves_the_schedule_and_its_pass_ends(tmp_path, mix):
    index, options = write_index(tmp_path, {"a": 300, "b": 300}), {"mix": mix, "window": 16}
    state = on_ranks(index, 4, 2, **options)[0].state_dict(step=5)
    emptied = without_rows(index, {("b", None): range(300)})
    samplers = on_ranks(emptied, 4, 2, state, **options)
    for sampler in samplers:
        batches = take(sampler, 27)
        assert {record["__source__"] for batch in batches for record in batch} == {"a"}
        assert all(len(texts(batch)) == 2 for batch in batches[11:])
    refilled = with_rows(emptied, {("b", None): 40})
    samplers = on_ranks(refilled, 4, 2, samplers[0].state_dict(), weights={"a": 0}, **options)
    assert len({text for batch in global_batches(samplers, 10) for text in batch}) == 40


def test_a_state_is_refused_without_the_list_of_removed_rows(tmp_path):
    index = write_index(tmp_path, {"a": 400})
    state = on_ranks(index, 10, 1)[0].state_dict(step=7)
    without_rows(index, {("a", None): [3]})
    shutil.rmtree(tmp_path / "drops")
    assert len(take(on_ranks(tmp_path, 10, 1)[0], 50)) == 50
    with pytest.raises(StateError, match="drops/"):
        on_ranks(tmp_path, 10, 1, state)


def test_a_state_saved_after_an_update_is_refused_by_the_version_before_it(tmp_path):
    index = write_index(tmp_path, {"a": 400})
    state = on_ranks(index, 10, 1)[0].state_dict(step=7)
    (resumed,) = on_ranks(without_rows(index, {("a", None): [3]}), 10, 1, state)
    later = resumed.state_dict(step=7 + len(take(resumed, 2)))
    with pytest.raises(StateError, match="other data"):
        on_ranks(index, 10, 1, later)


def test_a_pass_is_not_taken_for_the_next_when_an_append_restores_the_count(tmp_path):
    index = write_index(tmp_path, {"a": 400})
    (old,) = on_ranks(index, 10, 1)
    seen = [text for batch in take(old, 7) for text in texts(batch)]
    updated = with_rows(without_rows(index, {("a", None): range(30)}), {("a", None): 30})
    batches = global_batches(on_ranks(updated, 10, 1, old.state_dict()), 33 + 40)
    rest = labelled("a", range(30, 400)) - set(seen)
    assert sorted(itertools.chain(*batches[:33])) == sorted(rest)
    assert sorted(itertools.chain(*batches[33:])) == sorted(r["text"] for r in updated)


def test_steps_before_the_restore_and_pickled_samplers_skip_removed_records_too(tmp_path):
    index = write_index(tmp_path, {"a": 400})
    (old,) = on_ranks(index, 10, 1)
    first, gone = global_batches([old], 7), labelled("a", range(100))
    (resumed,) = on_ranks(without_rows(index, {("a", None): range(100)}), 10, 1, old.state_dict())
    resumed.seek(0)
    expected = [[text for text in batch if text not in gone] for batch in first]
    assert global_batches([pickle.loads(pickle.dumps(resumed))], 7) == expected
