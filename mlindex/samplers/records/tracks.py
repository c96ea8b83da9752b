"""From each source's share to the tracks of its partitions: their weights, batches and lanes."""

from collections.abc import Iterable, Mapping
from fractions import Fraction
from typing import TYPE_CHECKING, Any, NamedTuple

from mlindex.errors import ArgumentError
from mlindex.index.index import Index
from mlindex.index.root import PartitionMeta, SourceMeta
from mlindex.order.lanes import choose_lanes
from mlindex.order.phase import Rules, Track
from mlindex.order.schedule import integer_weights, whole_parts
from mlindex.order.timeline import Stages
from mlindex.samplers.records.budget import BatchSize, BatchSizes
from mlindex.samplers.records.shares import Blend, Shares, shares_by_stage
from mlindex.wording import option

if TYPE_CHECKING:
    from mlindex.builder.statistics import Measure


class _Sized(NamedTuple):
    """A source's `size` in what shares count, and each partition with its batch size on one rank.

    `steps` are each partition's steps for one unit of that size.
    """

    size: Fraction
    partitions: list[tuple[PartitionMeta, int]]
    steps: list[Fraction]


class TrackMaker:
    """Makes the tracks of one index for the `blend` it is given, or for other shares of that."""

    def __init__(
        self, index: Index, blend: Blend, batch_size: BatchSize, num_replicas: int, lanes: int
    ) -> None:
        self.sources = {source.name: source for source in index.root.sources}
        self.blend, self.batch_sizes = (
            blend.checked(self.sources),
            BatchSizes(batch_size, self.sources),
        )
        self._folder, self._num_replicas, self._lanes = index.folder, num_replicas, lanes
        self._sized: dict[str, _Sized] = {}
        self._measures: dict[tuple[str, str], Mapping[str | None, Measure]] = {}
        self._with_records = {n: None for n, source in self.sources.items() if self._kept(source)}

    def stages(self, blend: Blend, rules: Rules) -> Stages:
        """The tracks that a checked `blend` draws from each first step on."""
        self._require_records(blend)
        shares = shares_by_stage(blend, self._with_records, lambda name: self._size(name).size)
        # The order of the index's sources matters only to an epoch in row order.
        in_row_order = not (rules.shuffle or rules.endless)
        stages = {start: self._tracks(stage, rules) for start, stage in shares.items()}
        for tracks in () if in_row_order else stages.values():
            tracks.sort(key=lambda track: track.name)
        return stages

    def left_out(self) -> dict[str, dict[str, int]]:
        """For each selected source that `min_bucket` takes from, its buckets and records."""
        found = {}
        for name in self.blend.select_sources or self.sources:
            source, kept = self.sources[name], self._kept(self.sources[name])
            if buckets := len(source.partitions) - len(kept):
                found[name] = {
                    "buckets": buckets,
                    "records": source.rows - sum(p.rows for p in kept),
                }
        return found

    def measures(self, source: SourceMeta, field: str) -> Mapping[str | None, "Measure"]:
        # Imported here, as most samplers count nothing and never need the builder.
        from mlindex.builder.statistics import measures

        if (source.name, field) not in self._measures:
            self._measures[source.name, field] = measures(self._folder, source, field)
        return self._measures[source.name, field]

    def _kept(self, source: SourceMeta) -> list[PartitionMeta]:
        fewest = self.blend.min_bucket or 0
        return [p for p in source.partitions if p.bucket is None or p.rows >= fewest]

    def _require_records(self, blend: Blend) -> None:
        curriculum: Mapping[Any, Any] = blend.probabilities or {}
        stages: Iterable[Mapping[str, Any]] = curriculum.values() or [blend.weights or {}]
        selected = list(blend.select_sources or self.sources)
        for name in selected:
            if curriculum and blend.select_sources and not any(name in stage for stage in stages):
                raise ArgumentError(f"Source {name!r} is selected, but has no probability.")
            if name in self._with_records:
                continue
            is_named = any(stage.get(name) for stage in stages)
            if self.sources[name].rows and (
                is_named or self._with_records.keys().isdisjoint(selected)
            ):
                largest = max(partition.rows for partition in self.sources[name].partitions)
                raise ArgumentError(
                    f"{option('min_bucket', blend.min_bucket)} leaves out every bucket of "
                    f"{name!r}, whose largest has {largest:,} records."
                )
            if is_named:
                raise ArgumentError(
                    f"Source {name!r} is empty, but {blend.given[0]} gives it a share."
                )

    def _size(self, name: str) -> _Sized:
        if name not in self._sized:
            source, field = self.sources[name], self.blend.share_by
            kept = self._kept(source)
            partitions = [(p, self.batch_sizes.of(source, p.bucket, self.measures)) for p in kept]
            steps = [Fraction(partition.rows, batch) for partition, batch in partitions]
            size = sum(steps, Fraction())
            if field is not None:
                measures = self.measures(source, field)
                size = sum((Fraction(measures[p.bucket].total) for p in kept), Fraction())
                if size <= 0:
                    raise ArgumentError(
                        f"Source {name!r} has a total {field} of {float(size):g}, so no number of "
                        f"steps gives it a share. Leave it out, or change {option('share_by')}."
                    )
            self._sized[name] = _Sized(size, partitions, [count / size for count in steps])
        return self._sized[name]

    def _tracks(self, shares: Shares, rules: Rules) -> list[Track]:
        partitions, steps = [], []
        for name, share in shares.items():
            sized = self._size(name)
            partitions += [(name, *partition) for partition in sized.partitions]
            steps += [share * count for count in sized.steps]
        parts = whole_parts(steps)
        tracks, total = [], sum(parts)
        for (name, meta, local), part, weight in zip(
            partitions, parts, integer_weights(parts), strict=True
        ):
            batch, runs = local * self._num_replicas, meta.rows // meta.run_rows
            lanes = choose_lanes(self._lanes * part, total, batch, runs) if rules.shuffle else 1
            stored = (meta.fingerprint, meta.rows, meta.run_rows)
            tracks.append(Track(name, meta.bucket, *stored, lanes, batch, weight))
        return tracks
