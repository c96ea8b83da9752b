"""The samplers whose states and orders are pinned under tests/fixtures.

`SAMPLERS` has one of every kind and `mix`, made only with what the first release had. state-1 holds
what that release drew and saved for them, and state-2-more what the second did, also for `JOBS`.
state-3 is for `JOBS_3`.
"""

import warnings
from pathlib import Path

import numpy as np
import torch

import mlindex as m
from tests.scepter.files import lines, multi_level, multi_source, write

INDEX = Path(__file__).parent / "fixtures" / "format-1" / "index"
DATA = range(29)
STAGES = {0: {"art": 1, "photos": 3}, 4: {"art": 2, "photos": 1}, 1030: {"art": 1}}


def mixed(rank=1, num_replicas=2, batch_size=2, **options):
    return m.MultiLevelBatchSamplerMultiSource(
        INDEX, batch_size, rank, num_replicas=num_replicas, with_ids=True, **options
    )


def by_record(folder):
    sources = {
        name: [{"id": n} for n in range(size)] for name, size in [("art", 9), ("photos", 50)]
    }
    index = m.build_index(sources, folder / "by-record", overwrite=True)
    return m.MultiLevelBatchSamplerMultiSource(
        index, 3, 1, num_replicas=2, mix="record", probabilities=STAGES
    )


def resolution(folder):
    pictures = [f"{n}.png,{300 + n * 37 % 500},{300 + n * 91 % 500}" for n in range(60)]
    file = write(folder / "sizes.csv", ["path,width,height", *pictures])
    return m.ResolutionBatchSampler({"DATA_FILE": file, "BATCH_SIZE": 2, "MAX_RESO": 512})


def mixture(shares=(1, 2, 1), **options):
    children = [mixed(), m.LoopSampler(size=9, rank=1, num_replicas=2), mixed(endless=False)]
    return m.MixtureOfSamplers(children, shares, 1, num_replicas=2, **options)


def after(before, step, sampler):
    """`sampler`, going on from where `before` would stand at `step`."""
    sampler.load_state_dict(before.state_dict(step=step))
    return sampler


def sources_walk(folder, **options):
    return m.MultiLevelBatchSamplerMultiSource(
        multi_source(folder), 3, 1, num_replicas=2, **options
    )


SAMPLERS = {
    "mix batch": lambda _: mixed(probabilities=STAGES),
    "mix rank": lambda _: mixed(probabilities=STAGES, mix="rank"),
    "mix record": by_record,
    "row order": lambda _: mixed(shuffle=False),
    "epochs": lambda _: mixed(endless=False),
    "epochs, drop_last": lambda _: mixed(endless=False, drop_last=True, batch_size=3),
    "epochs in row order": lambda _: mixed(endless=False, shuffle=False),
    "on other ranks": lambda _: after(mixed(), 3, mixed(2, 3, 1, temperature=3)),
    "an epoch on other ranks": lambda _: after(
        mixed(endless=False), 3, mixed(2, 3, 1, endless=False)
    ),
    "lone rank": lambda _: m.MultiLevelBatchSampler(INDEX, 2, 3, with_ids=True),
    "plain list": lambda folder: m.MultiLevelBatchSampler(
        write(folder / "list.txt", lines("cat", 40)), 2, record_format="scepter"
    ),
    "resolution": resolution,
    "walk": lambda folder: m.MultiLevelBatchSampler(multi_level(folder), 3, 1, num_replicas=2),
    "walk of sources": sources_walk,
    "walk by weights": lambda folder: sources_walk(folder, weights={"dogs": 2.5}),
    "walk by rank": lambda folder: sources_walk(
        folder, mix="rank", probabilities={"cats": 0.3, "dogs": 0.7}
    ),
    "mixture": lambda _: mixture(),
    "mixture in order": lambda _: mixture(keep_order=True),
    "mixture, changed": lambda _: after(mixture(), 3, mixture((5, 1, 1))),
    "mixture in order, changed": lambda _: after(
        mixture(keep_order=True), 3, mixture((5, 1, 1), keep_order=True)
    ),
    "distributed": lambda _: m.DistributedSampler(DATA, 3, 1, seed=5),
    "distributed, lazy": lambda _: m.DistributedSampler(DATA, 3, 1, lazy=True),
    "distributed, offset": lambda _: m.DistributedSampler(DATA, 3, 0, offset=1, lazy=True),
    "distributed, lone rank": lambda _: m.DistributedSampler(DATA, rank=2),
    "distributed on other ranks": lambda _: after(
        m.DistributedSampler(DATA, 3, 1), 2, m.DistributedSampler(DATA, 2, 1)
    ),
    "folds": lambda _: m.MultiFoldDistributedSampler(DATA, 2, 3, 1),
    "folds, lone rank": lambda _: m.MultiFoldDistributedSampler(DATA, 2, rank=1),
    "eval": lambda _: m.EvalDistributedSampler(DATA, 3, 2),
    "eval, padded": lambda _: m.EvalDistributedSampler(DATA, 3, 2, True),
    "torch default": lambda _: m.TorchDefault(DATA, True, seed=3),
    "loop": lambda _: m.LoopSampler({"SEED": 4}, size=29, rank=1, num_replicas=3),
    "loop without a size": lambda _: m.LoopSampler(),
    "loop, lone rank": lambda _: m.LoopSampler(size=29, rank=1),
    "poisson": lambda _: m.UniformWithReplacementSampler(
        num_samples=200, sample_rate=0.05, generator=torch.Generator().manual_seed(1)
    ),
    "poisson, dense": lambda _: m.UniformWithReplacementSampler(
        num_samples=20, sample_rate=0.25, generator=np.random.default_rng(1)
    ),
    "distributed poisson": lambda _: m.DistributedUniformWithReplacementSampler(
        total_size=200,
        sample_rate=0.1,
        shuffle_seed=2,
        generator=np.random.default_rng(1),
        num_replicas=2,
        rank=1,
    ),
}


def make(name, folder):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", m.MlindexWarning)
        return SAMPLERS[name](folder)


def drawn(sampler, count):
    """The next `count` items, through as many epochs as that takes."""
    items = []
    while len(items) < count:
        sampler.seek(sampler.step)
        items += (item for _, item in zip(range(count - len(items)), sampler, strict=False))
    return items


def global_steps(ranks, count):
    """Each of the next steps' records over all `ranks`, as "SOURCE-ROW" and without padding."""
    steps = zip(*(drawn(one, count) for one in ranks), strict=True)
    return [
        [f"{r['__source__']}-{r['__row__']}" for own in step for r in own if "__padding__" not in r]
        for step in steps
    ]


# What the second release added. Each is (the saved step, the options, {step: shares set live}).
CURRICULUM = {0: {"a": 1, "b": 3}, 10: {"a": 5, "b": 1}, 40: {"a": 1, "b": 1}}
PLAIN = {"select_sources": ["a", "b"]}
JOBS = {
    "default": (21, {}, {}),
    "record": (21, {"mix": "record", **PLAIN}, {}),
    "record, at step 0": (0, {"mix": "record", **PLAIN}, {}),
    "record, at a window's end": (32, {"mix": "record", "window": 16, **PLAIN}, {}),
    "record, curriculum": (21, {"mix": "record", "window": 16, "probabilities": CURRICULUM}, {}),
    "record, live": (21, {"mix": "record", "window": 32, **PLAIN}, {19: {"a": 1, "b": 4}}),
    "rank, curriculum": (21, {"mix": "rank", "window": 16, "probabilities": CURRICULUM}, {}),
    "curriculum": (21, {"probabilities": CURRICULUM}, {}),
    "live": (21, {}, {7: {"a": 1, "c": 2}, 15: {"b": 1, "c": 1}}),
    "max_passes, running": (9, {"max_passes": {"c": 2}, "weights": {"c": 9}}, {}),
    "max_passes, spent": (70, {"max_passes": {"c": 2}, "weights": {"c": 9}}, {}),
    "min_bucket": (21, {"min_bucket": 10}, {}),
    "share_by": (21, {"share_by": "id", "probabilities": {"a": 1, "c": 1}}, {}),
    "budget": (21, {"batch_size": m.Budget("id", 1000, max_records=4), "temperature": 2}, {}),
    "held out": (3, {"split": "val"}, {}),
    "held out, epochs": (3, {"split": "val", "endless": False}, {}),
    "epochs in row order": (9, {"endless": False, "shuffle": False}, {}),
}


# And what version 3 of the state added. The source "d" of their index is clumped.
JOBS_3 = {
    "default": (21, {}, {}),
    "pooled": (21, {"mix": "record", "temperature": 2}, {}),
    "pooled, curriculum": (21, {"mix": "record", "probabilities": CURRICULUM}, {}),
    "pooled, live": (21, {"mix": "record"}, {7: {"a": 1, "c": 2}, 21: {"b": 1, "d": 1}}),
    "pooled, epochs": (71, {"mix": "record", "endless": False, "min_bucket": 10}, {}),
    "pooled, row order": (21, {"mix": "record", "shuffle": False}, {}),
    "pooled, max_passes": (9, {"mix": "record", "max_passes": {"c": 2}, "weights": {"c": 9}}, {}),
    "max_passes": (9, {"max_passes": {"c": 1.5}, "weights": {"c": 9}}, {}),
    "curriculum": (21, {"probabilities": CURRICULUM}, {}),
    "clumped": (21, {"select_sources": "d"}, {}),
    "held out": (3, {"split": "val", "padding": True}, {}),
}


def job(index, options):
    """Both ranks of a job, before it has begun."""
    options = {"batch_size": 3, **options}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", m.MlindexWarning)
        return [
            m.MultiLevelBatchSamplerMultiSource(
                index, rank=rank, num_replicas=2, with_ids=True, **options
            )
            for rank in range(2)
        ]


def steps_until(ranks, stop, live):
    """`global_steps` up to `stop`, with the shares that are set `live` on the way."""
    steps = []
    for step, shares in [*live.items(), (stop, None)]:
        steps += global_steps(ranks, step - len(steps))
        for sampler in ranks if shares else ():
            sampler.set_probabilities(shares)
    return steps


def large_manifest(folder):
    """A manifest that a build would shuffle by default."""
    return write(folder / "large.csv", ["id,label", *(f"{n},{n // 100}" for n in range(17_000))])
