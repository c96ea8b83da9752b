"""Chains of removals, joins, appends and restores, checked against lists of ids."""

import itertools
import json
from collections import defaultdict
from pathlib import Path
from random import Random
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pytest

from mlindex import ReadOptions, build_index, update_index
from mlindex.order.hashing import derive_key, hashed
from tests.commands import mlindex
from tests.sampling import on_ranks

pytestmark = pytest.mark.filterwarnings("ignore::mlindex.MlindexWarning")

SEED, WINDOW, LANES = 3, 16, 4
MOST_PASSES, MOST_ROWS = 600, 200


class Data:
    """An index, and what each of its versions should hold: {(source, bucket): [id, ...]}."""

    def __init__(self, url, bucketed):
        self.url, self.bucketed, self.ids = url, bucketed, itertools.count()
        self.versions, self.tags, self.joined = [{}], {}, {}
        tables = {"a": self._added("a", 70), "b": self._added("b", 9)}
        options = {"bucket": "kind"} if bucketed else {}
        build_index(tables, url, block_rows=2, workers=1, **options)

    @property
    def now(self):
        return self.versions[-1]

    def rows(self, source):
        return [n for name in sorted(self.now) if name[0] == source for n in self.now[name]]

    def change(self, random):
        # An append must be given every earlier join again, so there is one at most.
        kind = random.choice(
            ["remove", "remove", "empty", "append", "append" if self.joined else "join"]
        )
        self.versions.append({name: list(ids) for name, ids in self.now.items()})
        everything = sorted(itertools.chain(*self.now.values()))
        if kind == "append":
            source = random.choice("ab")
            table = self._added(source, random.randint(1, 25))
            build_index({source: table}, self.url, append=True, workers=1, **self.joined)
        elif kind == "join":
            tags = dict.fromkeys(everything[:: random.randint(1, 5)], len(self.versions))
            self.tags |= tags
            self.joined = {
                "join": pa.table({"id": list(tags), "tag": list(tags.values())}),
                "on": "id",
            }
            update_index(self.url, workers=1, **self.joined)
        else:
            if kind == "empty":
                gone = set(self.now[random.choice(sorted(self.now))])
            else:
                first = random.randrange(len(everything))
                gone = set(everything[first :: random.randint(1, 4)][: random.randint(1, 40)])
            gone = {-1} | gone - {0}  # So that something is left, and something is listed.
            update_index(self.url, exclude={"id": sorted(gone)}, workers=1)
            kept = {name: [n for n in ids if n not in gone] for name, ids in self.now.items()}
            self.versions[-1] = {name: ids for name, ids in kept.items() if ids}

    def _added(self, source, count):
        ids = list(itertools.islice(self.ids, count))
        kinds = ["rare" if n % 7 == 3 else "common" for n in ids]
        for n, kind in zip(ids, kinds, strict=True):
            self.now.setdefault((source, kind if self.bucketed else None), []).append(n)
            self.tags[n] = 0
        return pa.table({"id": ids, "kind": kinds, "tag": [0] * count})


class Drawn(NamedTuple):
    step: int
    epoch: int
    name: tuple
    id: int
    seed: int


def next_steps(sampler, count):
    """`count` batches, each after its epoch, through as many epochs as they take."""
    found = []
    while len(found) < count:
        epoch = sampler.machine.steps.epoch_at(sampler.step)
        found += [
            (epoch and epoch.number, batch)
            for batch in itertools.islice(sampler, count - len(found))
        ]
    return found


def check_commands(data, state, flags, ranks, first, batches):
    """`sample` and `locate` must tell the same story as the samplers' `batches[rank][step]`."""
    file = Path(data.url).with_name("state.json")
    file.write_text(json.dumps(state))
    job = [data.url, "--state", file, "--world-size", ranks, "--lanes", LANES, *flags]
    job += ["--start-step", first, "--steps", len(batches[0])]
    printed = mlindex("sample", *job, "--rank", ranks - 1, "--with-ids").lines
    last = [record for batch in batches[-1] for record in batch]
    assert printed == [{k: v for k, v in r.items() if k != "__seed__"} for r in last]
    wanted = last[len(last) // 2]
    uses = [
        (first + step, rank, place)
        for rank, own in enumerate(batches)
        for step, batch in enumerate(own)
        for place, record in enumerate(batch)
        if record["id"] == wanted["id"] and "__padding__" not in record
    ]
    job += ["--source", wanted["__source__"], "--index-version", len(data.versions)]
    found = mlindex("locate", *job, "--row", wanted["__row__"])
    assert [(use["step"], use["rank"], use["place"]) for use in found.lines] == sorted(uses)


def check_passes(name, draws, versions, version_at):
    """Each pass gives each record of one version once, except those that were removed in time.

    Its seed tells a record's pass, and its row in the version that the pass counts in.
    """
    keys = hashed(derive_key(SEED, "seeds", *name), np.arange(MOST_PASSES))
    seeds = hashed(keys[:, None], np.arange(MOST_ROWS)) >> np.uint64(32)
    members = [version.get(name, []) for version in versions]
    passes, by_id = defaultdict(list), defaultdict(list)
    for drawn in draws:
        rows = {ids.index(drawn.id) for ids in members if drawn.id in ids}
        ((number, row),) = [(n, r) for r in rows for n in np.flatnonzero(seeds[:, r] == drawn.seed)]
        passes[number].append((drawn, row))
        by_id[drawn.id].append(number)
    for n, numbers in by_id.items():
        assert len(set(numbers)) == len(numbers), f"{n} came twice in a pass"
        if n in members[-1]:
            assert len(numbers) == max(numbers) - min(numbers) + 1, f"{n} missed a pass"
    earliest = 0
    for number, following in itertools.pairwise(sorted(passes)):
        # Ranks that choose for themselves are in step only at the end of a window.
        over = version_at(passes[following][0][0].step // WINDOW * WINDOW + WINDOW - 1)
        seen = {drawn.id for drawn, _ in passes[number]}
        assert any(
            all(ids[row : row + 1] == [drawn.id] for drawn, row in passes[number])
            and not (set(ids) - seen) & set(members[over])
            for ids in members[earliest:]
        ), f"pass {number} of {name} is not whole"
        earliest = version_at(max(0, passes[number][-1][0].step // WINDOW * WINDOW - 1))


def check_epochs(draws, versions, version_at):
    epochs = [list(own) for _, own in itertools.groupby(draws, lambda drawn: drawn.epoch)]
    for own, following in itertools.pairwise(epochs):
        ends = (versions[version_at(step)] for step in (own[0].step, following[0].step))
        throughout = set.intersection(*(set(itertools.chain(*end.values())) for end in ends))
        ids = [drawn.id for drawn in own]
        assert len(set(ids)) == len(ids)
        assert throughout <= set(ids)


def run_chain(random, folder, mix, endless):
    data = Data(f"{folder}/index", bucketed=random.random() < 0.5)
    options = {
        "mix": mix,
        "endless": endless,
        "shuffle": random.random() < 0.75,
    }
    options |= {
        "seed": SEED,
        "window": WINDOW,
        "with_ids": True,
        "with_seeds": True,
        "padding": True,
    }
    state, draws, versions_by_step, jobs = None, [], [], random.randint(2, 5)
    for job in range(jobs):
        for _ in range(random.randint(1, 2) if job else 0):
            data.change(random)
        ranks = 3 if mix == "rank" else random.choice([1, 2, 3, 6])
        batch = random.choice([6, 12]) if mix != "rank" else 6
        shares = {source: random.randint(source == "a", 3) for source in "ab" if data.rows(source)}
        flags = [f"--prob={s}={n}" if endless else f"--select={s}" for s, n in shares.items()]
        own = {"probabilities": shares} if endless else {}
        samplers = on_ranks(
            data.url, batch, ranks, state, read=ReadOptions(lanes=LANES), **own, **options
        )
        first, count = len(versions_by_step), random.randint(1, 24)
        if job == jobs - 1:
            count += 2 * WINDOW + -(first + count) % WINDOW
        runs = [next_steps(sampler, count) for sampler in samplers]
        versions_by_step += [len(data.versions) - 1] * count
        for step, batches in enumerate(zip(*runs, strict=True), first):
            (epoch,) = {epoch for epoch, _ in batches}
            for _, records in batches:
                assert len(records) == 1 or not any("__padding__" in r for r in records)
                assert 1 <= len(records) <= batch // ranks
                for record in records:
                    source, n = record["__source__"], record["id"]
                    assert (data.rows(source)[record["__row__"]], record["tag"]) == (
                        n,
                        data.tags[n],
                    )
                    if "__padding__" not in record:
                        name = source, record.get("__bucket__")
                        draws.append(Drawn(step, epoch, name, n, record["__seed__"]))
        if state:
            batches = [[records for _, records in run] for run in runs]
            check_commands(
                data, state, [*flags, "--batch-size", batch // ranks], ranks, first, batches
            )
        state, *others = (sampler.state_dict(step=first + count) for sampler in samplers)
        assert all(other == state for other in others)
    for name in {drawn.name for drawn in draws}:
        own = [drawn for drawn in draws if drawn.name == name]
        check_passes(name, own, data.versions, versions_by_step.__getitem__)
    if not endless:
        check_epochs(draws, data.versions, versions_by_step.__getitem__)


@pytest.mark.parametrize(
    ("mix", "endless"), [("rank", True), *itertools.product(["batch", "record"], [True, False])]
)
@pytest.mark.parametrize(
    "chain", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(1, 10))]
)
def test_each_surviving_record_comes_once_a_pass_and_no_removed_one_comes(
    tmp_path, mix, endless, chain
):
    run_chain(Random(f"{mix} {endless} {chain}"), tmp_path, mix, endless)
