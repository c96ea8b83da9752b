"""Print the steps of a job that draw a given record, one JSON object a line."""

import argparse
import itertools
import json
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache, reduce
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mlindex.cli import UsageError, flags, sampling
from mlindex.errors import ArgumentError, RowError, StateError
from mlindex.index.index import Index
from mlindex.index.lineage import Lineage
from mlindex.index.packs import any_piece, kept_fields
from mlindex.index.root import SourceMeta
from mlindex.index.selection import Selection
from mlindex.order.draws import Share, Use, locate
from mlindex.order.phase import PartitionName
from mlindex.stages.where import Condition
from mlindex.wording import counted

_MOST_RECORDS = 1000

USAGE = "INDEX {--row N | --where CONDITION} --state FILE [flags]"
EXAMPLES = {
    "The steps so far that drew one picture": (
        "mlindex locate index --state state.json --where 'path==art/001.png'"
    ),
    "Without a state, describe the job": (
        "mlindex locate index --batch-size 8 --steps 100 --source art --row 7"
    ),
}


class _Record(NamedTuple):
    """`row` counts in the partition `name`, and `source_row` in its whole source."""

    name: PartitionName
    row: int
    source_row: int


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = flags.one_of(parser, "the record", required=True)
    add("--row N", "its __row__, as --with-ids gives it", type=flags.at_least(0))
    add("--where CONDITION", "or a value that it has, as in id==123", repeatable=True)
    add = flags.group(parser, "the record")
    add("--source NAME", "its source, which --row needs if the index has several")
    sampling.add_job(parser, "how many steps to search (default: all that the state has made)")


def run(args: argparse.Namespace) -> None:
    try:
        job = sampling.open_job(args, looks_back=True)
        numbered = job.steps.index
    except StateError:
        if args.row is None or args.index_version is None:
            raise
        # The job has gone on to later versions than the one that --row counts in.
        latest = argparse.Namespace(**{**vars(args), "index_version": None})
        job = sampling.open_job(latest, looks_back=True)
        numbered = flags.open_index(args, job.steps.index.split)
    records = _by_value(args, numbered) if args.where else [_by_row(args, job, numbered)]
    is_drawn = False
    for record in records:
        which = {"source": record.name[0], "row": record.source_row} if args.where else {}
        for step, rank, place, pass_number in _uses(job, record):
            use = {"step": step, "rank": rank, "place": place, "pass": pass_number}
            print(json.dumps(use | which))
            is_drawn = True
    if not is_drawn:
        what = "that record" if len(records) == 1 else f"any of those {len(records):,} records"
        _note(f"No step from {job.span[0]:,} to {job.span[-1]:,} draws {what}.")
    elif unknown := [span for span, size in job.by_world_size() if size is None]:
        _note(
            f"The state shows no more than one rank up to step {unknown[-1][-1]:,}. If the job had "
            "more, give --world-size."
        )


def _uses(job: sampling.Job, record: _Record) -> Iterator[Use]:
    row_in = cache(job.steps.stream.renumbering.row_in(record.name, record.row))
    for span, size in job.by_world_size():
        stream = replace(job.steps.stream, share=Share(0, size or 1))
        for use in locate(stream.timeline, record.name, row_in, span, size or 1):
            yield use._replace(place=stream.place_in_batch(use))


def _by_row(args: argparse.Namespace, job: sampling.Job, numbered: Index) -> _Record:
    """The record of the job's index that is --row in `numbered`, which may be an earlier one."""
    if args.source is None and len(numbered.sources) > 1:
        raise UsageError(f"give a --source: {', '.join(map(repr, numbered.sources))}")
    (source,) = _sources(numbered, args.source)
    if args.index_version is None and _is_renumbered(job, source):
        raise UsageError(
            f"the rows of source {source.name!r} were renumbered during the job, by a removal or "
            "an append to its buckets. Give the --index-version that --row counts in (the latest "
            f"is {numbered.version}), or use --where"
        )
    row = args.row
    for partition in source.partitions:
        if row >= partition.rows:
            row -= partition.rows
            continue
        name, index = (source.name, partition.bucket), job.steps.index
        lineage = Lineage(index.folder, index.root)
        since = lineage.since(*name, partition.rows, partition.fingerprint)
        if since is None or (row := int(since.new_rows(row))) < 0:
            raise RowError(f"That record is no longer in version {index.version}, the job's.")
        return _Record(name, row, args.row)
    raise RowError(f"Source {source.name!r} has {source.rows:,} records, so no row {args.row:,}.")


def _is_renumbered(job: sampling.Job, source: SourceMeta) -> bool:
    """Whether a `__row__` from the job's logs may no longer mean the same record."""
    phases = job.steps.stream.timeline.phases
    tracks = [[track for track in phase.tracks if track.source == source.name] for phase in phases]
    numberings = {(track.name, track.numbering) for own in tracks for track in own}
    maps = (job.steps.stream.renumbering.row_map(*key) for key in numberings)
    sizes = {frozenset((t.bucket, t.rows) for t in own) for own in tracks if own}
    return any(since and since.drops for since in maps) or bool(source.bucket_by and len(sizes) > 1)


def _by_value(args: argparse.Namespace, index: Index) -> list[_Record]:
    conditions = list(map(Condition.parse, args.where))
    sources = _sources(index, args.source)
    # A source without the fields cannot hold the record. If that is all of them, a scan says so.
    roots = [{c.operand.field, c.operand.field.partition(".")[0]} for c in conditions]
    sources = [s for s in sources if all(r & set(s.schema.names) for r in roots)] or sources
    matches = itertools.chain.from_iterable(_matches(index, s, conditions) for s in sources)
    records = list(itertools.islice(matches, _MOST_RECORDS + 1))
    shown = " and ".join(map(str, conditions))
    if not records:
        raise ArgumentError(f"No record in the split {index.split!r} has {shown}.")
    if len(records) > _MOST_RECORDS:
        raise ArgumentError(
            f"More than {counted(_MOST_RECORDS, 'record')} have {shown}. Add another --where."
        )
    return records


def _matches(index: Index, source: SourceMeta, where: Sequence[Condition]) -> Iterator[_Record]:
    selection = Selection(index.folder, [source])
    for part in selection.parts:
        for first, batch in selection.read(part):
            found = (pc.indices_nonzero(_mask(condition, batch)).to_numpy() for condition in where)
            for row in (first + reduce(np.intersect1d, found)).tolist():
                yield _Record((source.name, part.partition.bucket), row - part.first_row, row)


def _mask(condition: Condition, batch: pa.RecordBatch) -> pa.Array:
    """A pack matches if a value that it has kept of its documents does."""
    field = condition.operand.field
    if field not in kept_fields(batch.schema):
        return condition.mask(batch)
    return any_piece(batch[field], condition.mask(pa.record_batch({field: batch[field].flatten()})))


def _sources(index: Index, name: str | None) -> Sequence[SourceMeta]:
    return (index if name is None else index.sources[name]).root.sources


def _note(text: str) -> None:
    print(text, file=sys.stderr)
