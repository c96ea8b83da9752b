"""From a sampler's arguments to its steps: those of an index, or a walk through SCEPTER's lists."""

from functools import partial

from mlindex.errors import ArgumentError
from mlindex.index.index import Index
from mlindex.samplers.opening import (
    _Held,  # noqa: F401  Pickles of version 0.2 look for it here.
    open_index_file,
)
from mlindex.samplers.ranks import Ranks, find_ranks
from mlindex.samplers.records.arguments import RecordArguments
from mlindex.samplers.records.layout import RecordLayout
from mlindex.samplers.records.steps import IndexSteps
from mlindex.samplers.records.walk import WalkSteps
from mlindex.scepter.records import ScepterOptions


def open_steps(given: RecordArguments) -> IndexSteps | WalkSteps:
    ranks = find_ranks(given.rank, given.num_replicas, check_ranks=given.check_ranks)
    return _open(given, ranks, may_shuffle=given.shuffle)


def open_index_steps(given: RecordArguments) -> IndexSteps:
    """`open_steps`, for the commands."""
    steps = open_steps(given)
    if not isinstance(steps, IndexSteps):
        raise ArgumentError(steps.cannot("Looking at a job's steps"))
    return steps


def _open(given: RecordArguments, ranks: Ranks, *, may_shuffle: bool) -> IndexSteps | WalkSteps:
    scepter = ScepterOptions.of(vars(given))
    if given.in_columns and scepter.change_records:
        raise ArgumentError(
            f"{scepter.change_records[0]} does not apply to record_format="
            f"{given.record_format!r}. Use `prefixes`, or another format."
        )
    opened = open_index_file(
        given.index_file,
        given.storage_options,
        given.read.retry_policy,
        scepter,
        as_text=given.record_format == "scepter",
        bucket=given.bucket,
        may_shuffle=may_shuffle,
    )
    if not isinstance(opened.data, Index):
        return WalkSteps(opened, given, ranks, RecordLayout(given, scepter, opened))
    index = opened.data if given.split is None else opened.data.with_split(given.split)
    _require_buckets(index, given.bucket)
    layout = RecordLayout(given, scepter, opened._replace(data=index))
    is_shuffled = opened.command and any(source.shuffled for source in index.root.sources)
    unshuffled = partial(_open, given, ranks, may_shuffle=False) if is_shuffled else None
    return IndexSteps(index, given, ranks, layout, unshuffled)


def _require_buckets(index: Index, bucket: str | None) -> None:
    for source in index.root.sources if bucket else ():
        # What follows the sizes only names the fields.
        if not f"{source.bucket_by},".startswith(f"{bucket},"):
            raise ArgumentError(
                f"Source {source.name!r} of {index.url} has "
                f"{f'the buckets {source.bucket_by}' if source.bucket_by else 'no buckets'}. "
                f"Build it with --bucket {bucket}, or draw it as it is with MultiLevelBatchSampler."
            )
