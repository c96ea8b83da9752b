"""Whatever a training loop does with a Loader, what it consumes is the sampler's order."""

import multiprocessing
import random
import tempfile

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

import mlindex as m
from tests.indexes import write_index
from tests.sampling import (
    assert_whole_passes,
    rows_by_partition,
    take,
    texts,
    through_json,
)

pytestmark = [
    pytest.mark.filterwarnings("ignore:This DataLoader will create"),
    pytest.mark.filterwarnings("ignore:.*multi-threaded, use of fork"),
]

SIZES, GLOBAL_BATCH = {"a": 31, "b": 14}, 6
SHARES = st.fixed_dictionaries({"a": st.integers(0, 5), "b": st.integers(1, 5)})
RANKS = st.sampled_from([1, 2, 3])


class Fault:
    """A transform that fails, in any process, while `failing` is set."""

    def __init__(self):
        self.failing = multiprocessing.RawValue("b")

    def __call__(self, record):
        if self.failing.value:
            raise OSError("a passing fault")
        return record


class Job(RuleBasedStateMachine):
    """The model is one rank that never restarts: a plain sampler with the same changes."""

    workers = st.just({})

    @initialize(data=st.data(), endless=st.booleans(), ranks=RANKS)
    def start(self, data, endless, ranks):
        self.folder = tempfile.TemporaryDirectory()
        self.index, self.fault = write_index(self.folder.name, SIZES, run_rows=4), Fault()
        self.endless, self.changes = endless, []
        self.step = self.restart = 0  # `restart` is where a new iterator of an epoch begins.
        self.consumed, self.consumed_then = [], []
        self.launch(ranks, data.draw(self.workers))
        self.saved = self.loaders[0].state_dict(), 0, []

    def sampler(self, rank=0, ranks=1):
        size = GLOBAL_BATCH // ranks
        return m.MultiLevelBatchSamplerMultiSource(
            self.index, size, rank, num_replicas=ranks, endless=self.endless
        )

    def launch(self, ranks, options):
        dataset = m.RecordDataset(self.fault)
        self.loaders = [
            m.Loader(self.sampler(rank, ranks), dataset, collate_fn=texts, **options)
            for rank in range(ranks)
        ]
        self.iterators = None

    def expected(self):
        model = self.sampler()
        for step, shares in self.changes:
            model.seek(step)
            model.set_probabilities(shares)
        model.seek(self.step)
        return sorted(texts(next(iter(model))))

    @rule()
    def new_iterator(self):
        for loader in self.loaders:  # Or else an epoch that was left would give way to the next.
            loader.set_epoch(loader.epoch)
        self.iterators = list(map(iter, self.loaders))
        if not self.endless:
            self.step = self.restart
            del self.consumed[self.step :]

    @rule(count=st.integers(1, 6))
    def train(self, count):
        for _ in range(count):
            if self.iterators is None:
                self.new_iterator()
            batch = sorted(text for batches in self.iterators for text in next(batches))
            assert batch == self.expected()
            self.consumed.append(batch)
            self.step += 1
            if not self.endless and self.step % len(self.loaders[0]) == 0:
                assert [list(batches) for batches in self.iterators] == [[]] * len(self.loaders)
                self.iterators, self.restart = None, self.step

    @rule()
    def leave_the_loop(self):
        self.iterators = None

    @rule()
    def peek(self):
        assert sorted(text for loader in self.loaders for text in loader.peek()) == self.expected()

    @precondition(lambda self: self.iterators)
    @rule()
    def fail_in_a_worker(self):
        """Every rank's next batch fails, even if it was prefetched, and then the fault passes."""
        self.fault.failing.value = True
        for loader, batches in zip(self.loaders, self.iterators, strict=True):
            loader.collate_fn = texts  # This drops what was loaded ahead.
            with pytest.raises(OSError, match="passing fault"):
                next(batches)
        self.fault.failing.value = False
        self.restart = self.step

    @precondition(lambda self: self.endless)
    @rule(shares=SHARES)
    def change_shares(self, shares):
        for loader in self.loaders:
            loader.set_probabilities(shares)
        self.changes.append((self.step, shares))

    @rule()
    def save(self):
        states = [loader.state_dict() for loader in self.loaders]
        assert states == states[:1] * len(states)
        self.saved = through_json(states[0]), self.step, list(self.changes)
        self.consumed_then = list(self.consumed)

    @rule(data=st.data(), ranks=RANKS)
    def restore(self, data, ranks):
        state, self.step, changes = self.saved
        self.restart, self.changes = self.step, list(changes)
        self.consumed = list(self.consumed_then)
        self.launch(ranks, data.draw(self.workers))
        for loader in self.loaders:
            loader.load_state_dict(state)

    @invariant()
    def every_rank_knows_the_step(self):
        assert {loader.step for loader in self.loaders} == {self.step} == {len(self.consumed)}

    @invariant()
    def no_record_is_repeated_or_missed(self):
        for source, steps in rows_by_partition(self.consumed).items():
            assert_whole_passes(steps, [SIZES[source]])

    def teardown(self):
        self.iterators = self.loaders = None
        if hasattr(self, "folder"):
            self.folder.cleanup()


class JobWithWorkers(Job):
    workers = st.sampled_from(
        [{}, {"num_workers": 1}, {"num_workers": 2}, {"num_workers": 1, "persistent_workers": True}]
    )


TestWithoutWorkers = Job.TestCase
TestWithoutWorkers.settings = settings(max_examples=25, stateful_step_count=20)
TestWithWorkers = pytest.mark.slow(JobWithWorkers.TestCase)
TestWithWorkers.settings = settings(max_examples=15, stateful_step_count=15)


def augment(record):
    return record["text"], random.Random(record["__seed__"]).random()


def test_augmentations_from_a_records_seed_are_the_same_after_a_resume_on_other_ranks(tmp_path):
    index = write_index(tmp_path, SIZES)

    def job(ranks, steps, state=None, **options):
        samplers = [
            m.MultiLevelBatchSampler(index, 6 // ranks, rank, num_replicas=ranks, with_seeds=True)
            for rank in range(ranks)
        ]
        loaders = [
            m.Loader(s, m.RecordDataset(augment), collate_fn=list, **options) for s in samplers
        ]
        for loader in loaders if state else ():
            loader.load_state_dict(state)
        drawn = zip(*(take(loader, steps) for loader in loaders), strict=True)
        return [sorted(item for batch in step for item in batch) for step in drawn], loaders[0]

    whole, _ = job(1, 20)
    first, loader = job(2, 7, num_workers=2)
    assert first + job(3, 13, loader.state_dict(), num_workers=1)[0] == whole
    assert len({noise for step in whole for _, noise in step}) == 120  # New ones in each pass.
