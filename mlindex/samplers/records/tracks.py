"""From each source's share to the tracks of its partitions: their weights, batches and lanes."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from fractions import Fraction
from typing import TYPE_CHECKING, Any, NamedTuple

from mlindex.errors import ArgumentError, unknown, whole_number
from mlindex.index.index import Index
from mlindex.index.packs import real_tokens
from mlindex.index.root import PartitionMeta, SourceMeta
from mlindex.order.lanes import choose_clumped_lanes, choose_lanes, choose_pooled_lanes, widening
from mlindex.order.phase import PartitionName, Rules, Track
from mlindex.order.quotas import integer_weights, whole_parts
from mlindex.order.timeline import Curriculum
from mlindex.samplers.records.arguments import BatchSize, RecordArguments
from mlindex.samplers.records.budget import Budget
from mlindex.samplers.records.shares import CheckedBlend, Shares, owner
from mlindex.wording import option

if TYPE_CHECKING:
    from mlindex.builder.statistics import Measure

_USUAL_RUN_BYTES = 512 << 10  # A build aims at half of this, unless there are many columns.


class _Sized(NamedTuple):
    """A source's `size` in what shares count, and each partition with its batch size on one rank.

    `steps` are each partition's steps for one unit of that size.
    """

    size: Fraction
    partitions: list[tuple[PartitionMeta, int]]
    steps: list[Fraction]


class BatchSizes:
    """One rank's batch size for each partition."""

    def __init__(self, batch_size: BatchSize, sources: Mapping[str, SourceMeta]) -> None:
        self._sizes: dict[PartitionName, int | Budget] = {}
        self._default = None
        if not isinstance(batch_size, Mapping):
            self._default = _checked_size("batch_size", batch_size)
            return
        for key, size in batch_size.items():
            name, bucket = key if isinstance(key, tuple) and len(key) == 2 else (key, None)
            if not isinstance(name, str) or name not in sources:
                raise unknown("source", name, sources)
            buckets = [p.bucket for p in sources[name].partitions if p.bucket is not None]
            if bucket is not None and bucket not in buckets:
                raise unknown(f"bucket of {name!r}:", bucket, buckets)
            self._sizes[name, bucket] = _checked_size(f"batch_size[{key!r}]", size)

    @property
    def counted(self) -> str | None:
        """The field that every batch size counts, if all are budgets of one."""
        sizes = self._sizes.values() or [self._default]
        fields = {size.field if isinstance(size, Budget) else None for size in sizes}
        return fields.pop() if len(fields) == 1 else None

    def of(self, source: str, bucket: str | None) -> int | Budget:
        size = self._sizes.get((source, bucket), self._sizes.get((source, None), self._default))
        if size is None:
            key = repr(source) if bucket is None else f"{source!r} or {(source, bucket)!r}"
            raise ArgumentError(f"batch_size has no entry for {key}.")
        return size


def _checked_size(name: str, size: Any) -> int | Budget:
    return size if isinstance(size, Budget) else whole_number(name, size, 1)


def kept_partitions(
    sources: Sequence[SourceMeta], rules: Rules, min_bucket: int
) -> dict[str, list[PartitionMeta]]:
    """Those that `min_bucket` leaves to sources that are drawn together."""
    pooled = Counter[str | None]()
    for source in sources if rules.mix == "record" else ():
        pooled.update({p.bucket: p.rows for p in source.partitions})
    return {
        source.name: [
            p
            for p in source.partitions
            if p.bucket is None or pooled.get(p.bucket, p.rows) >= min_bucket
        ]
        for source in sources
    }


class TrackMaker:
    """Makes the tracks of one index for the `blend` that is `given`, or for other shares of it."""

    def __init__(self, index: Index, given: RecordArguments, num_replicas: int) -> None:
        self.sources = {source.name: source for source in index.root.sources}
        self.blend = given.blend.checked(self.sources)
        self.batch_sizes = BatchSizes(given.batch_size, self.sources)
        self.min_bucket = int(given.min_bucket or 0)
        self._folder, self._num_replicas, self._lanes = index.folder, num_replicas, given.read.lanes
        self._with_rows = [name for name, source in self.sources.items() if source.rows]
        self._clumped = {
            name
            for name, source in self.sources.items()
            if source.clumped and not source.is_held_out(index.split)
        }
        self._alone: dict[str, _Sized | None] = {}
        self._pooled: tuple[list[str], dict[str, _Sized]] = [], {}  # The latest.
        self._measures: dict[tuple[str, str], Mapping[str | None, Measure]] = {}
        self._totals: dict[tuple[str, str], Mapping[str | None, float]] = {}

    def stages(self, blend: CheckedBlend, rules: Rules) -> Curriculum:
        """The tracks that `blend` draws from each first step on."""
        for name in sorted(self.sources.keys() & (blend.selected or ())):
            if blend.curriculum and not any(owner(name, s) for s in blend.curriculum.values()):
                raise ArgumentError(f"Source {name!r} is selected, but has no probability.")
        stages = {}
        for start in blend.starts:
            drawn = blend.drawn(start, self._with_rows)
            sized = self._sized(drawn, rules)
            self._require_buckets(blend.stage(start), drawn, sized)
            shares = blend.shares(start, {name: one.size for name, one in sized.items()})
            stages[start] = tracks = self._tracks(shares, sized, rules)
            # The order of the index's sources matters only to an epoch in row order.
            if rules.shuffle or rules.endless:
                tracks.sort(key=lambda track: track.name)
        return stages

    def empty(self, blend: CheckedBlend) -> list[str]:
        """The sources and folders that `blend` gives a share, and that have no records."""
        found = set()
        for stage in map(blend.stage, blend.starts) if self._with_rows != [*self.sources] else ():
            shared = {owner(name, stage) for name in self.sources if blend.selects(name)}
            shared -= {owner(name, stage) for name in self._with_rows}
            found |= {name for name in shared if name is not None and stage[name]}
        return sorted(found)

    def left_out(self, rules: Rules) -> dict[str, dict[str, int]]:
        """For each drawn source that `min_bucket` takes from, its buckets and records."""
        blend, found = self.blend, {}
        for drawn in (blend.drawn(start, self._with_rows) for start in blend.starts):
            for name, kept in self._kept(drawn, rules).items():
                source = self.sources[name]
                if buckets := len(source.partitions) - len(kept):
                    records = source.rows - sum(partition.rows for partition in kept)
                    found[name] = {"buckets": buckets, "records": records}
        return found

    def measures(self, source: SourceMeta, field: str) -> Mapping[str | None, "Measure"]:
        # Imported here, as most samplers count nothing and never need the builder.
        from mlindex.builder.statistics import measures

        if (source.name, field) not in self._measures:
            self._measures[source.name, field] = measures(self._folder, source, field)
        return self._measures[source.name, field]

    def totals(self, source: SourceMeta, field: str) -> Mapping[str | None, float]:
        """The sum of `field` in each bucket. That of packs leaves their padding out."""
        if (source.name, field) not in self._totals:
            self._totals[source.name, field] = real_tokens(self._folder, source, field) or {
                bucket: one.total for bucket, one in self.measures(source, field).items()
            }
        return self._totals[source.name, field]

    def _kept(self, names: Collection[str], rules: Rules) -> dict[str, list[PartitionMeta]]:
        return kept_partitions([self.sources[name] for name in names], rules, self.min_bucket)

    def _require_buckets(self, stage: Shares, drawn: list[str], left: Collection[str]) -> None:
        """Refuse a `min_bucket` that leaves nothing, or nothing of what has been given a share."""
        if len(left) == len(drawn):
            return
        given = {owner(name, stage) for name in left} | ({None} if left else set())
        for name in (name for name in drawn if owner(name, stage) not in given):
            largest = max(partition.rows for partition in self.sources[name].partitions)
            raise ArgumentError(
                f"{option('min_bucket', self.min_bucket)} leaves out every bucket of {name!r}, "
                f"whose largest has {largest:,} records."
            )

    def _sized(self, names: list[str], rules: Rules) -> dict[str, _Sized]:
        """Those of these sources that have a partition to draw."""
        if rules.mix != "record":
            for name in (name for name in names if name not in self._alone):
                self._alone[name] = self._together([name], rules).get(name)
            return {name: sized for name in names if (sized := self._alone[name])}
        if self._pooled[0] != names:
            self._pooled = names, self._together(names, rules)
        return self._pooled[1]

    def _together(self, names: list[str], rules: Rules) -> dict[str, _Sized]:
        """Sources whose buckets of one name share their steps, and so their batch size."""
        kept, sizes = self._kept(names, rules), defaultdict[str | None, set[int]](set)
        for name, partitions in kept.items():
            for bucket in (partition.bucket for partition in partitions):
                size = self.batch_sizes.of(name, bucket)
                if isinstance(size, Budget):
                    measure = self.measures(self.sources[name], size.field)[bucket]
                    size = size.records((name, bucket), measure)
                sizes[bucket].add(size)
        for bucket, own in sizes.items():
            if len(own) > 1 and not self.batch_sizes.counted:
                where = "" if bucket is None else f" in the bucket {bucket!r}"
                raise ArgumentError(
                    f"{option('mix', 'record')} needs one batch_size for all sources{where}."
                )
        return {
            name: self._size(self.sources[name], [(p, min(sizes[p.bucket])) for p in partitions])
            for name, partitions in kept.items()
            if partitions
        }

    def _size(self, source: SourceMeta, partitions: list[tuple[PartitionMeta, int]]) -> _Sized:
        steps = [Fraction(partition.rows, batch) for partition, batch in partitions]
        size = sum(steps, Fraction())
        if (field := self.blend.share_by) is not None:
            totals = self.totals(source, field)
            size = sum((Fraction(totals[p.bucket]) for p, _ in partitions), Fraction())
            if size <= 0:
                raise ArgumentError(
                    f"Source {source.name!r} has a total {field} of {float(size):g}, so no number "
                    f"of steps gives it a share. Leave it out, or change {option('share_by')}."
                )
        return _Sized(size, partitions, [count / size for count in steps])

    def _shared_lanes(self, name: str, partition: PartitionMeta) -> int:
        """Fewer if a build has widened its runs, so that they take no more memory."""
        is_widened = (
            partition.run_rows * partition.decoded_bytes > _USUAL_RUN_BYTES * partition.rows
        )
        columns = len(self.sources[name].schema) if is_widened else 1
        return max(1, int(self._lanes / widening(columns)))

    def _tracks(self, shares: Shares, sized: Mapping[str, _Sized], rules: Rules) -> list[Track]:
        partitions, steps = [], []
        for name, share in shares.items():
            partitions += [(name, *partition) for partition in sized[name].partitions]
            steps += [share * count for count in sized[name].steps]
        parts = whole_parts(steps)
        clumped = self._clumped if rules.shuffle else set()
        choose = choose_pooled_lanes if rules.mix == "record" else choose_lanes
        tracks, total = [], sum(parts)
        in_clumps = sum(
            part for one, part in zip(partitions, parts, strict=True) if one[0] in clumped
        )
        for (name, meta, local), part, weight in zip(
            partitions, parts, integer_weights(parts), strict=True
        ):
            batch, lanes, shared = local * self._num_replicas, 1, self._shared_lanes(name, meta)
            if name in clumped:
                lanes = choose_clumped_lanes(shared, part, in_clumps, batch, meta.rows)
            elif rules.shuffle:
                lanes = choose(shared, part, total, batch, meta.rows // meta.run_rows)
            stored = (meta.fingerprint, meta.rows, meta.run_rows)
            tracks.append(Track(name, meta.bucket, *stored, lanes, batch, weight, name in clumped))
        return tracks
