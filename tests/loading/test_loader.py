"""`Loader`, under the habits that lose records behind a plain DataLoader."""

import gc
import json
import multiprocessing
import pickle
import subprocess
import sys
from collections import Counter
from functools import partial

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp

import mlindex as m
from mlindex import Loader, RecordDataset
from tests import released
from tests.indexes import write_index
from tests.sampling import take, texts, through_json

pytestmark = [
    pytest.mark.filterwarnings("ignore:This DataLoader will create"),
    pytest.mark.filterwarnings("ignore:.*multi-threaded, use of fork"),
]

FORK = {"num_workers": 2, "multiprocessing_context": "fork"}
WORKERS = pytest.mark.parametrize(
    "workers", [{}, FORK, {**FORK, "persistent_workers": True}], ids=["none", "two", "persistent"]
)


@pytest.fixture(scope="module")
def index(tmp_path_factory):
    return write_index(tmp_path_factory.mktemp("index"), {"a": 26, "b": 10})


def sampler_of(index, **options):
    return m.MultiLevelBatchSamplerMultiSource(index, 4, **options)


def loader_of(index, workers=None, *, max_steps=None, dataset=None, **options):
    sampler = sampler_of(index, **options)
    return Loader(sampler, dataset, max_steps=max_steps, collate_fn=texts, **workers or {})


def order(index, steps, **options):
    return list(map(texts, released.drawn(sampler_of(index, **options), steps)))


def restored(loader, state):
    loader.load_state_dict(through_json(state))
    return loader


class Echo:
    def __getitem__(self, key):
        return key


@pytest.mark.parametrize("name", released.SAMPLERS)
def test_it_gives_every_samplers_items_and_resumes_them(name, tmp_path):
    def make():
        sampler = released.make(name, tmp_path)
        sampler.seek(sampler.step)
        yields = sampler.machine.steps.yields
        single = {"batch_size": None} if yields in ("positions", "anything") else {}
        return Loader(sampler, Echo(), collate_fn=lambda items: items, **single)

    def drawn(loader, count):
        items = []
        while len(items) < count:
            loader.seek(loader.step)
            items += take(loader, count - len(items))
        return items

    first = make()
    assert drawn(first, 7) + drawn(restored(make(), first.state_dict()), 20) == released.drawn(
        released.make(name, tmp_path), 27
    )


@WORKERS
def test_short_epochs_of_an_endless_sampler_follow_on(index, workers):
    loader, found = loader_of(index, workers), []
    for steps in (1, 3, 2):
        found += take(loader, steps)
    assert loader.step == loader.sampler.step == 6
    found += take(restored(loader_of(index), loader.state_dict()), 3)
    assert found == order(index, 9)


@WORKERS
def test_a_peek_moves_nothing_and_its_batch_is_loaded_once(index, workers):
    loader, expected = loader_of(index, workers, endless=False), order(index, 10, endless=False)
    first, before = loader.peek(), loader.state_dict()
    assert (loader.peek(), loader.step, loader.state_dict()) == (expected[0], 0, before)
    batches = iter(loader)
    assert next(batches) is first
    assert loader.peek() == expected[1]
    assert list(batches) == expected[1:]


@WORKERS
def test_an_epoch_starts_again_after_a_look_and_moves_on_after_its_last_batch(index, workers):
    loader, expected = loader_of(index, workers, endless=False), order(index, 40, endless=False)
    assert len(loader) == 10
    take(loader, 1)
    assert take(loader, 10) == expected[:10]  # As a trainer that never asks for an eleventh.
    assert (loader.step, loader.epoch) == (10, 1)
    assert take(loader, 2) == expected[10:12]
    loader.set_epoch(3)
    assert list(loader) == expected[30:]


def test_a_restored_step_holds_while_its_epoch_lasts(index):
    expected, saving = order(index, 20, endless=False), loader_of(index, endless=False)
    take(saving, 4)
    loader = restored(loader_of(index, endless=False), saving.state_dict())
    next(iter(loader))
    loader.set_epoch(0)
    assert take(loader, 2) == expected[4:6]
    loader.set_epoch(0)
    assert list(loader) == expected[4:10]
    assert list(loader) == expected[10:]


def test_a_loop_that_sets_epochs_repeats_none_after_a_save_at_the_last_batch(index):
    saving = loader_of(index, endless=False)
    take(saving, 10)
    loader, found = restored(loader_of(index, endless=False), saving.state_dict()), []
    for epoch in range(2):
        loader.set_epoch(epoch)
        found.append(list(loader))
    assert found == [[], order(index, 20, endless=False)[10:]]


def test_the_sampler_itself_may_be_saved_restored_and_set(index):
    loader = loader_of(index, FORK, endless=False)
    batches, expected = iter(loader), order(index, 30, endless=False)
    take(batches, 3)
    assert take(restored(loader_of(index, endless=False), loader.sampler.state_dict()), 1) == [
        expected[3]
    ]
    loader.sampler.seek(7)
    assert list(batches) == expected[7:10]
    loader.sampler.set_epoch(2)
    assert (loader.batch_sampler, list(loader)) == (None, expected[20:])


def mixture_of(index):
    children = [sampler_of(index, select_sources="a"), sampler_of(index, endless=False)]
    return m.MixtureOfSamplers(children, [1, 1])


@pytest.mark.parametrize("workers", [{}, FORK], ids=["none", "two"])
@pytest.mark.parametrize("make", [sampler_of, partial(sampler_of, endless=False), mixture_of])
def test_a_look_at_the_sampler_leaves_the_loop_and_its_state_alone(index, make, workers):
    loader, found = Loader(make(index), max_steps=10, collate_fn=texts, **workers), []
    for batch in loader:
        found.append(batch)
        before = loader.state_dict()
        for sampler in (loader.sampler, *getattr(loader.sampler, "samplers", ())):
            next(iter(sampler))
        assert loader.state_dict() == before
    assert found == list(map(texts, take(make(index), 10)))


def test_a_rollback_during_an_epochs_last_batch_is_followed(index):
    loader, expected = loader_of(index, endless=False), order(index, 10, endless=False)
    batches = iter(loader)
    take(batches, 8)
    state = loader.state_dict()
    take(batches, 2)
    loader.load_state_dict(state)
    assert list(batches) == expected[8:]


@pytest.mark.parametrize("sets_epochs", [False, True])
def test_max_steps_ends_a_job_of_epochs_for_good(index, sets_epochs):
    loader, lengths = loader_of(index, max_steps=15, endless=False), []
    for epoch in range(4):
        if sets_epochs:
            loader.set_epoch(epoch)
        lengths.append(len(list(loader)))
    assert (lengths, loader.step) == ([10, 5, 0, 0], 15)


def test_a_subclass_that_draws_its_epoch_at_once_is_counted_right():
    class Eager(m.DistributedSampler):
        def __iter__(self):
            return iter(list(super().__iter__()))

    def make():
        return Loader(Eager(range(38)), range(38), batch_size=4, collate_fn=list)

    first = make()
    found = take(first, 3) + list(restored(make(), first.state_dict()))
    assert [position for batch in found for position in batch] == list(Eager(range(38)))


def test_a_stop_iteration_in_a_worker_does_not_pass_for_the_end(index):
    dataset = RecordDataset(lambda record: next(iter(())))
    with pytest.raises(m.MlindexError, match="raised StopIteration"):
        list(loader_of(index, FORK, dataset=dataset, endless=False))


def test_a_new_iterator_ends_the_one_before(index):
    loader = loader_of(index)
    old = iter(loader)
    next(old)
    new = iter(loader)
    with pytest.raises(m.StateError, match="peek"):
        next(old)
    del old
    assert next(new) == order(index, 2)[1]
    iter(Loader(loader.sampler))
    with pytest.raises(m.StateError, match="a sampler of its own"):
        next(new)


def test_max_steps_ends_an_endless_job_across_restarts(index):
    loader = loader_of(index, FORK, max_steps=7)
    found = take(loader, 3)
    loader = restored(loader_of(index, FORK, max_steps=7), loader.state_dict())
    assert (len(loader), found + list(loader), list(loader)) == (7, order(index, 7), [])
    with pytest.raises(m.StateError, match="ends at step 7"):
        loader.peek()


@WORKERS
@pytest.mark.parametrize("endless", [True, False])
def test_after_an_error_the_failed_step_comes_next(index, workers, endless, tmp_path):
    gc.collect()
    expected, children = order(index, 6, endless=endless), multiprocessing.active_children()

    def fails_once(record):
        if record["text"] == expected[2][0] and not (tmp_path / "failed").exists():
            (tmp_path / "failed").touch()
            raise OSError("a passing fault")
        return record

    loader = loader_of(index, workers, dataset=RecordDataset(fails_once), endless=endless)
    batches = iter(loader)
    found = take(batches, 2)
    with pytest.raises(OSError, match="a passing fault"):
        next(batches)
    assert (loader.step, multiprocessing.active_children()) == (2, children)
    assert found + take(batches if endless else loader, 4) == expected


def test_a_samplers_error_comes_after_the_batches_before_it(index):
    class Failing(m.MultiLevelBatchSamplerMultiSource):
        def __iter__(self):
            for batch in super().__iter__():
                if self.step > 2:
                    raise OSError("the store is down")
                yield batch

    batches = iter(Loader(Failing(index, 4), collate_fn=texts, **FORK))
    assert take(batches, 2) == order(index, 2)
    with pytest.raises(OSError, match="the store is down"):
        next(batches)


@WORKERS
def test_live_shares_hold_from_the_loops_step_in_a_running_loop(index, workers):
    loader = loader_of(index, workers, probabilities={"a": 1})
    batches = iter(loader)
    found = take(batches, 3)
    loader.set_probabilities({"b": 1})
    found += take(batches, 2)
    loader.set_probabilities({"a": 1})
    found += take(batches, 3)
    assert [batch[0][0] for batch in found] == list("aaabbaaa")
    assert found[:3] + found[5:] == order(index, 6, probabilities={"a": 1})


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("workers", [{}, FORK], ids=["none", "two"])
def test_positions_are_batched_as_a_dataloader_does_and_keep_their_rule(drop_last, workers):
    def make(kind, **options):
        sampler = m.DistributedSampler(range(21), 2, 1)
        how = {"batch_size": 4, "drop_last": drop_last, "collate_fn": list, **options}
        if kind is Loader:
            return Loader(sampler, range(21), **how)
        return kind(range(21), sampler=sampler, **how)

    ours, theirs = make(Loader, **workers), make(torch.utils.data.DataLoader)
    assert len(ours) == len(theirs)
    assert list(ours) == list(ours) == list(theirs)
    assert ours.step == len(theirs)
    ours.set_epoch(4)
    theirs.sampler.set_epoch(4)
    found = take(ours, 1)
    assert found + list(restored(make(Loader), ours.state_dict())) == list(theirs)
    ours.seek(4 * len(theirs) + 1)
    assert list(ours) == list(theirs)[1:]


def test_consumed_counts_what_the_loops_of_all_ranks_have_taken_through_a_restart(index):
    def job(ranks, steps, state=None):
        loaders = [loader_of(index, FORK, rank=n, num_replicas=ranks) for n in range(ranks)]
        for loader in loaders if state else ():
            loader.load_state_dict(state)
        batches = [batch for loader in loaders for batch in take(loader, steps)]
        assert loaders[0].consumed() == loaders[-1].consumed()
        return loaders[0], Counter(text[0] for batch in batches for text in batch)

    first, before = job(2, 5)
    second, after = job(1, 6, first.state_dict())
    assert second.consumed() == {
        name: {"records": count, "passes": pytest.approx(count / len(index.sources[name]))}
        for name, count in (before + after).items()
    }


@pytest.mark.parametrize("calls_set_epoch", [False, True])
def test_consumed_leaves_out_the_rest_of_an_epoch_that_was_left(index, calls_set_epoch):
    def records(loader):
        return Counter({name: one["records"] for name, one in loader.consumed().items()})

    loader, drawn = loader_of(index, endless=False), Counter()
    for epoch in range(4):
        if calls_set_epoch:
            loader.set_epoch(epoch)
        drawn.update(text[0] for batch in take(loader, 3) for text in batch)
        assert records(loader) == drawn
    assert loader.epoch == 3
    assert records(restored(loader_of(index, endless=False), loader.state_dict())) == drawn
    loader.set_epoch(7)
    assert records(loader) == drawn
    loader.seek(0)
    assert records(loader).total() == 0


def test_epochs_that_were_left_make_neither_the_state_nor_consumed_grow(index, monkeypatch):
    loader, sizes, drawn = loader_of(index, endless=False), [], 0
    for _ in range(40):
        drawn += sum(map(len, take(loader, 2)))
        sizes.append(len(loader.state_dict()["mlindex"]))
        loader = restored(loader_of(index, endless=False), loader.state_dict())
        loader.set_epoch(loader.epoch + 1)
    assert sizes[-1] < sizes[4] + 50
    steps, asked = loader.sampler.machine.steps, []
    consumed = steps.consumed
    monkeypatch.setattr(steps, "consumed", lambda step: asked.append(step) or consumed(step))
    assert sum(one["records"] for one in loader.consumed().values()) == drawn
    assert asked == [400]


@pytest.mark.parametrize(
    ("keep_order", "ranks", "counted"), [(True, 1, 20), (False, 1, 20), (False, 2, 16)]
)
def test_a_mixtures_consumed_names_each_childs_sources(index, keep_order, ranks, counted):
    children = [sampler_of(index, select_sources=name) for name in "ab"]
    loader = Loader(
        m.MixtureOfSamplers(children, [3, 1], 0, keep_order=keep_order, num_replicas=ranks)
    )
    drawn = Counter(batch["__source__"][0] for batch in take(loader, 20)[:counted])
    found = {name: figures["records"] for name, figures in loader.consumed().items()}
    assert found == {"0/a": 4 * drawn["a"], "1/b": 4 * drawn["b"]}
    with pytest.raises(m.ArgumentError, match="knows its sources"):
        Loader(m.MixtureOfSamplers([m.LoopSampler()], [1]), range(9)).consumed()


def test_positions_go_on_with_another_batch_size_and_steps_count_on():
    def make(size, **options):
        return Loader(m.LoopSampler(size=50), range(50), batch_size=size, **options)

    first = make(4)
    found = torch.cat(take(first, 5)).tolist()
    second = restored(make(3, max_steps=9), first.state_dict())
    assert second.step == 5
    assert found + torch.cat(list(second)).tolist() == take(m.LoopSampler(size=50), 32)


def test_an_empty_poisson_batch_has_the_fields_of_a_full_one(index):
    generator = np.random.default_rng(0)
    sampler = m.UniformWithReplacementSampler(num_samples=36, sample_rate=0.02, generator=generator)
    sizes = [(len(batch["id"]), len(batch["text"])) for batch in Loader(sampler, index)]
    assert (len(sizes), min(sizes)) == (50, (0, 0))


@pytest.mark.parametrize("workers", [{}, FORK], ids=["none", "two"])
@pytest.mark.parametrize(("name", "kind"), [("numpy", np.ndarray), ("torch", torch.Tensor)])
def test_columns_come_as_a_plain_dict(index, name, kind, workers):
    batch = Loader(sampler_of(index, record_format=name), **workers).peek()
    assert (type(batch), type(batch["id"]), batch["text"]) == (dict, kind, order(index, 1)[0])


def test_arrow_batches_come_whole(index):
    batch = Loader(sampler_of(index, record_format="arrow"), **FORK).peek()
    assert batch["text"].to_pylist() == order(index, 1)[0]


@WORKERS
def test_stats_count_the_skipped_records_that_the_loop_has_passed(index, workers):
    def refuse_odd(record):
        return record if record["id"] % 2 == 0 else 1 / 0

    spare = {"id": 0, "text": "spare"}
    dataset = RecordDataset(refuse_odd, on_error="skip", spare=spare, max_skipped=1)
    loader = loader_of(index, workers, dataset=dataset, endless=False)
    assert sum(map(len, [*loader, *loader])) == 36
    assert (loader.stats()["skipped"], loader.stats()["batches"]) == (36, 20)


@pytest.mark.filterwarnings("ignore:.*torch.distributed is (disabled|unavailable)")
def test_a_distributed_checkpoint_loads_whatever_has_changed(index, tmp_path):
    loader = loader_of(index, FORK, probabilities={"a": 1})
    take(loader, 5)
    dcp.save({"loader": loader}, checkpoint_id=tmp_path)
    resumed = loader_of(index, probabilities={"a": 1, "b": 1})
    dcp.load({"loader": resumed}, checkpoint_id=tmp_path)
    of_a = [batch for batch in take(resumed, 20) if batch[0].startswith("a")]
    assert of_a[0] == order(index, 6, probabilities={"a": 1})[5]


def test_workers_leave_the_global_generator_alone_and_end_with_their_iterator(index):
    before, children = torch.get_rng_state(), set(multiprocessing.active_children())
    loader = loader_of(index, FORK)
    take(loader, 2)
    gc.collect()
    assert torch.equal(torch.get_rng_state(), before)
    assert set(multiprocessing.active_children()) <= children


def test_a_running_loader_can_be_pickled(index):
    loader = loader_of(index, FORK)
    batches = iter(loader)
    take(batches, 2)
    assert take(pickle.loads(pickle.dumps(loader)), 2) == take(batches, 2)


def test_without_workers_it_needs_no_torch(index):
    code = (
        "import sys; sys.modules['torch'] = None; import mlindex as m;"
        "s = m.MultiLevelBatchSampler(sys.argv[1], 4, record_format='numpy');"
        "print(next(iter(m.Loader(s, num_workers=0)))['id'].dtype)"
    )
    assert subprocess.check_output([sys.executable, "-c", code, index.url], text=True) == "int64\n"


def test_its_repr_shows_the_rank_the_step_and_the_shares(index):
    sampler = sampler_of(index, rank=1, num_replicas=2, probabilities={"a": 1, "b": 3})
    loader = Loader(sampler, max_steps=2000)
    loader.seek(1200)
    assert repr(loader) == (
        "<Loader at step 1,200 of 2,000: <MultiLevelBatchSamplerMultiSource: rank 1 of 2, "
        "step 1,200, 'b' 75.0%, 'a' 25.0%>>"
    )


@pytest.mark.parametrize("text", ["", "[]", "{}", json.dumps({"loader": {"step": 1}}), 7])
def test_a_damaged_state_is_refused(index, text):
    with pytest.raises(m.StateError):
        loader_of(index).load_state_dict({"mlindex": text})


@pytest.mark.parametrize(
    ("make", "fix"),
    [
        (lambda i: Loader(RecordDataset(), sampler_of(i)), "samplers first"),
        (lambda i: Loader(sampler_of(i), i), "Leave the dataset out"),
        (lambda i: Loader(sampler_of(i), texts), r"RecordDataset\(function\)"),
        (lambda i: Loader(sampler_of(i), batch_size=4), "Set that on the sampler"),
        (lambda i: Loader(sampler_of(i), in_order=False), "cannot be counted"),
        (lambda i: Loader(sampler_of(i), shuffle=True), "the sampler decides"),
        (lambda i: Loader(m.DistributedSampler(i)), r"Loader\(sampler, index\)"),
        (lambda i: Loader(m.TorchDefault(i), i).set_probabilities({}), "has no shares"),
        (lambda i: Loader(m.MixtureOfSamplers([[[1]]], [1])), "cannot seek"),
        (lambda i: sampler_of(i).load_state_dict(loader_of(i).state_dict()), "Loader.load_state"),
        (lambda i: m.MultiLevelBatchSampler(i, 4, probabilities={}), "SamplerMultiSource"),
        (lambda i: m.MultiLevelBatchSampler(i, 4, world_size=2), "called num_replicas"),
        (lambda i: m.DistributedSampler(i, world_size=2), "called num_replicas"),
        (lambda _: next(iter(m.DistributedSampler(range(10**15)))), "lazy=True"),
    ],
)
def test_a_mistake_names_its_fix(index, make, fix):
    with pytest.raises(m.MlindexError, match=fix):
        make(index)


def test_a_worker_init_fn_runs_in_each_worker(index, tmp_path):
    def start(worker):
        (tmp_path / str(worker)).touch()

    list(loader_of(index, {**FORK, "worker_init_fn": start}, max_steps=4))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["0", "1"]
