"""Whatever is done to an index, `train` has no held-out or removed record, and none twice."""

import json
import shutil
import tempfile
import warnings
from pathlib import Path

import pytest
import xxhash
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from mlindex import Index, MlindexError, build_index, gc_index, update_index, verify_index

HOLDOUT = {"holdout": {"val": 0.25}, "holdout_key": "id"}
NAMES = st.sampled_from(["train", "train", "test", "extra"])
PER_FILE = 6


class Team(RuleBasedStateMachine):
    """Each record's id is also its one token, so that it can be found in a pack."""

    def __init__(self):
        super().__init__()
        self.home = Path(tempfile.mkdtemp())
        self.data, self.index = self.home / "data-0", self.home / "index-0"
        self.data.mkdir()
        self.made = 0
        self.named_test, self.removed, self.expected = set(), set(), set()
        self.written, self.packed, self.holds_out = set(), False, False

    def teardown(self):
        shutil.rmtree(self.home)

    def fresh(self, stem):
        self.made += 1
        return self.home / f"{stem}-{self.made}"

    def attempt(self, function, *arguments, **options):
        """Whether it went through. If it stops, it must leave the index as it was."""
        before = (self.index / "index.json").read_bytes()
        try:
            with warnings.catch_warnings(action="ignore"):
                function(*arguments, **options)
        except MlindexError:
            assert (self.index / "index.json").read_bytes() == before
            return False
        return True

    def splits(self):
        index = Index.open(self.index)
        return {
            name: [n for one in index.with_split(name) for n in one["input_ids"] if n]
            for name in index.splits
        }

    @rule(name=NAMES)
    def add_file(self, name):
        first = len(self.written) + 1
        new = range(first, first + PER_FILE)
        lines = (json.dumps({"id": n, "input_ids": [n]}) + "\n" for n in new)
        (self.data / f"{name}-{first}.jsonl").write_text("".join(lines))
        self.written.update(new)
        self.named_test.update(new if name == "test" else ())

    @initialize(holdout=st.booleans(), test=st.booleans())
    def build(self, holdout, test):
        for name in ["train", "train", *(["test"] if test else [])]:
            self.add_file(name)
        build_index(self.data, self.index, **(HOLDOUT if holdout else {}))
        self.expected, self.holds_out = set(self.written), holdout

    @rule(way=st.sampled_from(["move", "link", "copy"]))
    def move(self, way):
        new = self.fresh("data")
        if way == "link":
            new.symlink_to(self.data.resolve())
        else:
            (shutil.move if way == "move" else shutil.copytree)(self.data.resolve(), new)
        self.data = new

    @rule(options=st.sampled_from([{}, {"splits": True, "copies": "skip"}]))
    def append(self, options):
        if self.attempt(build_index, self.data, self.index, append=True, **options):
            self.expected = set(self.written)

    @precondition(lambda self: not self.packed)
    @rule(data=st.data(), by_list=st.booleans())
    def remove(self, data, by_list):
        key = data.draw(st.sampled_from(sorted(self.written)))
        how = {"exclude": {"id": [key]}} if by_list else {"where": f"id != {key}"}
        if self.attempt(update_index, self.index, allow_unmatched=True, **how):
            self.removed.add(key)

    @rule(elsewhere=st.booleans(), holdout=st.booleans(), pack=st.booleans())
    def derive(self, elsewhere, holdout, pack):
        out = self.fresh("index") if elsewhere else self.index
        options = {**(HOLDOUT if holdout else {}), **({"pack": "input_ids:4"} if pack else {})}
        if self.attempt(build_index, self.index, out, overwrite=True, **options):
            self.index, self.packed = out, self.packed or pack
            self.holds_out |= holdout

    @precondition(lambda self: self.holds_out)
    @rule()
    def replace_and_forget_the_holdout(self):
        assert not self.attempt(build_index, self.data, self.index, replace=True)

    @rule(mode=st.sampled_from(["replace", "overwrite"]), pack=st.booleans(), shuffle=st.booleans())
    def rebuild(self, mode, pack, shuffle):
        options = {mode: True, "shuffle": shuffle, "splits": True}
        options |= {
            **(HOLDOUT if self.holds_out else {}),
            **({"pack": "input_ids:4"} if pack else {}),
        }
        if self.attempt(build_index, self.data, self.index, **options):
            self.expected, self.packed = set(self.written), pack

    @rule()
    def collect(self):
        gc_index(self.index, keep_days=0)
        assert verify_index(self.index)

    @invariant()
    def every_record_is_there_once_and_in_its_split(self):
        splits = self.splits()
        assert sorted(n for ids in splits.values() for n in ids) == sorted(
            self.expected - self.removed
        )
        assert not self.named_test & set(splits["train"])
        if self.holds_out:
            assert all(xxhash.xxh3_64_intdigest(str(n).encode()) >= 2**62 for n in splits["train"])


@pytest.mark.parametrize("examples", [8, pytest.param(150, marks=pytest.mark.slow)])
def test_any_chain_of_changes(examples):
    run_state_machine_as_test(
        Team, settings=settings(max_examples=examples, stateful_step_count=14)
    )
