"""Ways to look at what samplers draw."""

import itertools
import json
from collections import defaultdict

from mlindex import MultiLevelBatchSamplerMultiSource


def take(sampler, steps):
    return list(itertools.islice(sampler, steps))


def texts(batch):
    return [record["text"] for record in batch if "__padding__" not in record]


def through_json(state):
    return json.loads(json.dumps(state))


def on_ranks(index, global_batch, ranks, state=None, **options):
    """One sampler for each of `ranks` ranks, all restored from `state` if there is one."""
    samplers = [
        MultiLevelBatchSamplerMultiSource(
            index, global_batch // ranks, rank, num_replicas=ranks, **options
        )
        for rank in range(ranks)
    ]
    for sampler in samplers if state else ():
        sampler.load_state_dict(through_json(state))
    return samplers


def global_batches(samplers, steps=None):
    """Each step's texts over all ranks, for `steps` steps or else an epoch."""
    runs = [take(sampler, steps) for sampler in samplers]
    return [[text for batch in step for text in texts(batch)] for step in zip(*runs, strict=True)]


def rows_by_partition(batches):
    """{label: [the rows of each step that drew on it]}"""
    found = defaultdict(list)
    for batch in batches:
        step = defaultdict(list)
        for text in batch:
            label, _, row = text.rpartition("-")
            step[label].append(int(row))
        for label, rows in step.items():
            found[label].append(rows)
    return found


def assert_whole_passes(steps, sizes):
    """Check that `steps` go through passes of `sizes` rows, the last size for ever.

    A step may end one pass and begin the next, in any order within the step.
    """
    sizes = itertools.chain(sizes, itertools.repeat(sizes[-1]))
    left = set(range(next(sizes)))
    for rows in map(list, steps):
        while len(rows) >= len(left):
            for row in left:
                assert row in rows, f"row {row} was skipped"
                rows.remove(row)
            left = set(range(next(sizes)))
        assert len(set(rows)) == len(rows), "a row came twice in one step"
        assert set(rows) <= left, "a row came twice in one pass"
        left -= set(rows)
