"""An evaluation counts each record once, in every round, or stops."""

import itertools
from dataclasses import replace

import pyarrow as pa
import pytest
import torch

import mlindex as m
from mlindex import Loader, RecordDataset
from tests.indexes import write_index
from tests.sampling import take

pytestmark = [
    pytest.mark.filterwarnings("ignore:This DataLoader will create"),
    pytest.mark.filterwarnings("ignore:.*multi-threaded, use of fork"),
]

ROWS, RANKS = 13, 4


@pytest.fixture(scope="module")
def val(tmp_path_factory):
    splits = [{"id": n, "part": "val" if n < ROWS else "train"} for n in range(2 * ROWS)]
    return m.build_index(splits, tmp_path_factory.mktemp("val"), split_field="part").with_split(
        "val"
    )


SAMPLERS = {
    "records": lambda at, **more: m.MultiLevelBatchSampler(at, 1, endless=False, **more),
    "distributed": m.DistributedSampler,
    "in order": lambda at, **more: m.DistributedSampler(list(at), shuffle=False, **more),
    "folds": m.MultiFoldDistributedSampler,
    "eval": m.EvalDistributedSampler,
}
every_sampler = pytest.mark.parametrize("name", SAMPLERS)


def loader_of(name, val, max_steps=None, collate_fn=None, **options):
    positions = {} if name == "records" else {"dataset": val, "batch_size": 2}
    sampler = SAMPLERS[name](val, **options)
    return Loader(sampler, max_steps=max_steps, collate_fn=collate_fn, **positions)


def on_ranks(name, val, **options):
    return [loader_of(name, val, rank=n, num_replicas=RANKS, **options) for n in range(RANKS)]


@pytest.mark.parametrize("name", [name for name in SAMPLERS if name != "eval"])
def test_it_stops_on_every_rank_if_it_would_need_padding(name, val):
    for loader in on_ranks(name, val):
        with pytest.raises(m.ArgumentError, match=r"3 repeated records.*padding=True.*=False"):
            next(iter(loader))
    assert len(list(loader_of(name, val, rank=0, num_replicas=ROWS))) == 1


@every_sampler
def test_with_padding_the_ranks_keep_in_step_and_the_repeats_are_marked(name, val):
    loaders, real = on_ranks(name, val, padding=True), []
    for loader in loaders:
        for batch in loader:
            ids = batch["id"].tolist()
            marks = batch.get("__padding__", torch.zeros(len(ids), dtype=bool))
            assert ids[: len(ids) - loader.padding] == batch["id"][~marks].tolist()
            real += batch["id"][~marks].tolist()
    assert sorted(real) == list(range(ROWS))
    assert len({loader.stats()["batches"] for loader in loaders}) == 1


@every_sampler
def test_without_padding_each_record_comes_once(name, val):
    loaders = on_ranks(name, val, padding=False)
    for _ in range(2):
        shares = [[batch["id"].tolist() for batch in loader] for loader in loaders]
        assert sorted(n for share in shares for batch in share for n in batch) == list(range(ROWS))
        assert list(map(len, shares)) == list(map(len, loaders))


@pytest.mark.parametrize("kind", [m.DistributedSampler, m.MultiFoldDistributedSampler])
def test_a_state_brings_its_jobs_choice_of_padding(kind):
    def make(**options):
        return kind(range(ROWS), num_replicas=RANKS, rank=3, shuffle=False, **options)

    earlier = make().state_dict(step=1)
    del earlier["padding"]
    for state, rest in [(earlier, [7, 11, 2]), (make(padding=False).state_dict(step=1), [7, 11])]:
        sampler = make()
        sampler.load_state_dict(state)
        assert list(sampler) == rest


@every_sampler
def test_a_round_that_was_left_early_starts_again(name, val):
    loader = loader_of(name, val, collate_fn=list, rank=0, num_replicas=2, padding=True)
    assert take(loader, 3) == take(loader, 3) == take(loader, 3)


@pytest.mark.parametrize("name", [name for name in SAMPLERS if name != "in order"])
def test_max_steps_stops_with_advice_that_works(name, val):
    with pytest.raises(m.ArgumentError, match=r"itertools.islice\(loader, 3\)"):
        next(iter(loader_of(name, val, max_steps=3)))
    loader = loader_of(name, val)
    assert [len(list(itertools.islice(loader, 3))) for _ in range(3)] == [3, 3, 3]
    endless = m.MultiLevelBatchSampler(val, 4, endless=True)
    assert len(list(Loader(endless, max_steps=9))) == 9


IN_ORDER = {
    "distributed": lambda rows, shuffle: m.DistributedSampler(rows, shuffle=shuffle),
    "folds": lambda rows, shuffle: m.MultiFoldDistributedSampler(rows, shuffle=shuffle),
    "default": m.TorchDefault,
    "eval": lambda rows, shuffle: m.EvalDistributedSampler(rows),
}


@pytest.mark.parametrize("name", IN_ORDER)
def test_positions_in_order_stop_on_a_source_that_was_shuffled_by_default(name, tmp_path):
    index = write_index(tmp_path, {"a": 5})

    def built(**how):
        sources = tuple(replace(source, **how) for source in index.root.all_sources)
        return m.Index(index.folder, replace(index.root, all_sources=sources))

    by_default = built(shuffle=None, shuffled=True)
    for rows in (by_default, by_default.sources["a"]):
        with pytest.raises(m.ArgumentError, match=r"'a'.*--no-shuffle.*--shuffle.*shuffle=True"):
            list(IN_ORDER[name](rows, False))
    assert list(IN_ORDER[name](built(shuffle=True, shuffled=True), False)) == list(range(5))
    assert name == "eval" or len(list(IN_ORDER[name](by_default, True))) == 5


def padded_rank(index, **options):
    """Its steps hold one record, and then one that is padding."""
    return m.MultiLevelBatchSampler(index, 1, 1, num_replicas=2, endless=False, **options)


@pytest.fixture(scope="module")
def three(tmp_path_factory):
    return write_index(tmp_path_factory.mktemp("three"), {"a": 3})


NEW_DICT = RecordDataset(lambda given: {"x": given["id"]})
DROPPING = {
    "transform": ("dict", NEW_DICT, None),
    "collate_fn": ("dict", None, lambda records: {"x": [r["id"] for r in records]}),
    "both": ("dict", RecordDataset(lambda record: record["id"]), lambda ids: {"x": ids}),
    "numpy": ("numpy", NEW_DICT, None),
    "torch": ("torch", NEW_DICT, None),
    "torch, collate_fn": ("torch", None, lambda batch: {"x": batch["id"]}),
    "arrow to dict": ("arrow", NEW_DICT, None),
    "arrow": ("arrow", RecordDataset(lambda batch: batch.select(["id"])), None),
    "scepter": ("scepter", RecordDataset(lambda values: {"x": values[0]}), None),
}


def mark_of(batch):
    if isinstance(batch, pa.RecordBatch):
        batch = batch.to_pydict()
    return [bool(mark) for mark in batch.get("__padding__", [False])]


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("name", DROPPING)
def test_the_mark_survives_any_transform_and_collation(three, name, workers):
    record_format, dataset, collate_fn = DROPPING[name]
    sampler = padded_rank(three, record_format=record_format)
    loader = Loader(sampler, dataset, collate_fn=collate_fn, num_workers=workers)
    assert [(mark_of(batch), loader.padding) for batch in loader] == [([False], 0), ([True], 1)]


def test_it_survives_a_transform_without_a_loader_and_in_a_mixture(three):
    plain = torch.utils.data.DataLoader(NEW_DICT, batch_sampler=padded_rank(three))
    mixed = Loader(m.MixtureOfSamplers([padded_rank(three)], [1]), NEW_DICT, max_steps=2)
    assert list(map(mark_of, plain)) == list(map(mark_of, mixed)) == [[False], [True]]


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("record_format", ["dict", "numpy", "arrow"])
@pytest.mark.parametrize("kind", [dict, tuple])
def test_a_stand_in_is_marked_too(three, record_format, kind, workers):
    def transform(given):
        ids = given["id"] if record_format != "arrow" else given["id"].to_numpy()
        if ids == 1:
            raise ValueError("damaged")
        return {"x": ids} if kind is dict else (ids,)

    sampler = m.MultiLevelBatchSampler(
        three, 1, shuffle=False, endless=False, record_format=record_format
    )
    loader = Loader(sampler, RecordDataset(transform, on_error="skip"), num_workers=workers)
    found = [(loader.padding, kind is dict and mark_of(batch)) for batch in loader]
    assert found == [(n, kind is dict and [bool(n)]) for n in (0, 1, 0)]


def test_stand_ins_of_records_that_are_loaded_one_by_one_are_marked_in_their_places(three):
    class OneByOne(RecordDataset):
        def __getitem__(self, record):
            return super().__getitem__(record)

    dataset = OneByOne(lambda record: {"x": 1 / (record["id"] - 1)}, on_error="skip")
    loader = Loader(m.MultiLevelBatchSampler(three, 3, shuffle=False, endless=False), dataset)
    assert [(mark_of(batch), loader.padding) for batch in loader] == [([False, True, False], 1)]


def test_a_batch_that_is_no_dict_leaves_the_mark_to_the_loader(three):
    loader = Loader(padded_rank(three), RecordDataset(lambda record: (record["id"], 0)))
    assert [(len(batch), loader.padding) for batch in loader] == [(2, 0), (2, 1)]
