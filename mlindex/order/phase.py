"""A phase: a stretch of steps in which the data, the weights and the batch sizes stay the same."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import cached_property
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from mlindex.order.hashing import Ints, derive_key, hashed
from mlindex.order.passes import Numbering, PassOrder, Recut
from mlindex.order.pooling import PooledBucket
from mlindex.order.quotas import ONE, Name, Quotas
from mlindex.order.schedule import WINDOW, Dealt, Debts, InTurn, Mixing, Schedule

MaxPasses: TypeAlias = Mapping[str, Fraction]  # By source.
Mix: TypeAlias = Literal["batch", "rank", "record"]
PartitionName: TypeAlias = tuple[str, str | None]
# What has become of a partition's rows since they had this numbering. Appends leave it the same.
Fate: TypeAlias = Callable[[PartitionName, Numbering], Literal["same", "renumbered", "emptied"]]

_MOST_RECORDS = 2**62  # That a job can draw.


class Rules(NamedTuple):
    """What stays the same for a whole job."""

    seed: int
    mix: Mix = "batch"
    shuffle: bool = True
    endless: bool = True
    drop_last: bool = False
    window: int = WINDOW
    purpose: str = "mix"  # With the seed, it keys the schedule.


class Track(NamedTuple):
    """A partition as a phase draws it: `batch` records a step over all ranks, at `weight`."""

    source: str
    bucket: str | None
    fingerprint: str
    rows: int
    run_rows: int
    lanes: int
    batch: int
    weight: int
    clumped: bool = False

    @property
    def name(self) -> PartitionName:
        return self.source, self.bucket

    @property
    def numbering(self) -> Numbering:
        return Numbering(self.rows, self.fingerprint)


class Cursor(NamedTuple):
    """Where a partition stands. A pass keeps the rows that it began with, and their order."""

    pass_number: int
    offset: int
    rows: int
    lanes: int
    numbering: Numbering
    recuts: tuple[Recut, ...] = ()
    clumped: bool = False

    @classmethod
    def beginning(cls, pass_number: int, track: Track) -> "Cursor":
        return cls(pass_number, 0, track.rows, track.lanes, track.numbering, (), track.clumped)

    def at(self, offset: int) -> "Cursor":
        return Cursor(self.pass_number, offset, *self[2:])

    def relaned(self, old: Track, new: Track, *, pooled: bool) -> "Cursor":
        """This cursor, with lanes that suit a phase that draws `new` in place of `old`."""
        # Too few lanes shuffle badly, and those of another batch size make all ranks read all runs.
        # Too many can wait for the next pass, so that shares that swing do not pile up recuts.
        unfit = self.lanes < new.lanes or (self.lanes != new.lanes and old.batch != new.batch)
        if pooled:  # Any number suits the batch, and every change of shares gives another.
            unfit = 3 * self.lanes <= 2 * new.lanes
        if not unfit or self.offset == self.rows:
            return self
        return self._replace(lanes=new.lanes, recuts=(*self.recuts, Recut(self.offset, self.lanes)))


class Epoch(NamedTuple):
    number: int
    start: int
    stop: int


class Totals(NamedTuple):
    """For each track, the steps that have drawn on it or its pooled bucket, and its records."""

    turns: Ints
    records: Ints


@dataclass(frozen=True)
class PhaseSchedule:
    """The schedule of an endless phase, or of one epoch of a finite one, which ends at `stop`.

    `cursors` stand at `start`, and everything counts from there. Each track has `left` records to
    give. `schedule` deals the steps to `pools` if there are any, and otherwise to `tracks`.
    """

    start: int
    stop: int | None
    tracks: Sequence[Track]
    cursors: Sequence[Cursor]
    left: Sequence[int]
    pools: Sequence[PooledBucket]
    schedule: Schedule | InTurn

    def deal(self, steps: range, choosers: range = range(1)) -> Dealt:
        """See `Schedule.deal`."""
        before = self._turns_before
        drawn, turns = self.schedule.deal(steps, choosers)
        return Dealt(drawn, turns - before[drawn])

    def turns_at(self, step: int) -> Ints:
        """How often each track, or its pooled bucket, is drawn before `step`."""
        turns = self.schedule.counts(step) - self._turns_before
        if not self.pools:
            return turns
        by_track = np.zeros(len(self.tracks), np.int64)
        for pool, count in zip(self.pools, turns, strict=True):
            by_track[pool.numbers] = count
        return by_track

    def taken_at(self, step: int) -> Ints:
        """Each track's records before `step`."""
        turns = self.turns_at(step)
        if not self.pools:
            taken: Ints = np.minimum(turns * [track.batch for track in self.tracks], self.left)
            return taken
        taken = np.zeros_like(turns)
        for pool in (pool for pool in self.pools if pool.numbers):
            taken[pool.numbers] = pool.taken(int(turns[pool.numbers[0]]))
        return taken

    def turns_for(self, number: int, records: int) -> int:
        """The turns in which a drawn track gives its first `records`."""
        if self.pools:
            pool, place = self.places[number]
            records = self.pools[pool].quotas.count_for(place, records)
        return -(-records // self.tracks[number].batch)

    def step_of(self, number: int, turn: int, chooser: int = 0) -> int:
        """The step at which a drawn track has had `turn` turns, and gets another."""
        taker = self.places[number][0] if self.pools else number
        return self.schedule.step_of(taker, int(self._turns_before[taker]) + turn, chooser)

    @cached_property
    def places(self) -> dict[int, tuple[int, int]]:
        """For each track in `pools`, its pool and its place in that."""
        pools = enumerate(pool.numbers for pool in self.pools)
        return {n: (pool, place) for pool, numbers in pools for place, n in enumerate(numbers)}

    @cached_property
    def _turns_before(self) -> Ints:
        return self.schedule.counts(self.start)


@dataclass(frozen=True)
class Phase:
    """`tracks` from step `start` on, with their `cursors` at that step.

    A track of weight 0 only keeps its place. In a finite job, `start` lies in epoch number `epoch`,
    which began at `epoch_start`. `owed_records` is set if buckets are pooled, and says what each
    track is owed of its pooled bucket's records.
    """

    rules: Rules
    start: int
    tracks: tuple[Track, ...]
    cursors: tuple[Cursor, ...]
    epoch: int = 0
    epoch_start: int = 0
    debts: Debts | None = None
    max_passes: MaxPasses = field(default_factory=dict)
    owed_records: tuple[int, ...] | None = None

    @classmethod
    def first(cls, rules: Rules, tracks: Sequence[Track], max_passes: MaxPasses) -> "Phase":
        cursors = tuple(Cursor.beginning(0, track) for track in tracks)
        owed = (0,) * len(tracks) if rules.mix == "record" else None
        return cls(rules, 0, tuple(tracks), cursors, max_passes=max_passes, owed_records=owed)

    @property
    def drawn(self) -> list[Track]:
        return [track for track in self.tracks if track.weight]

    @property
    def is_pooled(self) -> bool:
        return self.owed_records is not None

    @property
    def chooser(self) -> Literal["job", "rank", "slot"]:
        """What picks a source. Slots do so only in the phases of a state before version 3."""
        if self.rules.mix == "batch" or self.is_pooled:
            return "job"
        return "rank" if self.rules.mix == "rank" else "slot"

    @cached_property
    def left(self) -> list[int]:
        """In an endless job, each track's records from its cursor to its limit."""
        left = [_MOST_RECORDS] * len(self.tracks)
        for number, track in enumerate(self.tracks if self.max_passes else ()):
            if track.source in self.max_passes:
                cursor = self.cursors[number]
                ahead = self.max_passes[track.source] - cursor.pass_number
                current = min(ahead, Fraction(1))
                records = math.floor(current * cursor.rows + (ahead - current) * track.rows)
                left[number] = min(max(0, records - cursor.offset), _MOST_RECORDS)
        return left

    @cached_property
    def weights(self) -> list[int]:
        """The tracks' weights, but a source with a limit divides its own by the steps left."""
        weights = [track.weight for track in self.tracks]
        limited = defaultdict[str, list[int]](list)
        for number, track in enumerate(self.tracks if self.max_passes else ()):
            if track.weight and track.source in self.max_passes:
                limited[track.source].append(number)
        parts = ONE if self.is_pooled else 1  # Of a step, that a track can take.
        for numbers in limited.values():
            steps = [-(-self.left[n] * parts // self.tracks[n].batch) for n in numbers]
            weight, total = sum(weights[n] for n in numbers), sum(steps)
            for number, own in zip(numbers, steps, strict=True):
                weights[number] = max(1, weight * own // total) if own else 0
        return weights

    @property
    def mixing(self) -> Mixing:
        """How the phase deals its steps, if it is endless."""
        key = derive_key(self.rules.seed, self.rules.purpose)
        weights, one_chooser = self._by_taker(self.weights), self.chooser == "job"
        return Mixing(
            key, self._names, weights, self.start, self.rules.window, one_chooser, self.debts
        )

    def pass_order(self, track: Track, cursor: Cursor | None = None) -> PassOrder:
        """The order of the pass that `cursor` is in, or else of the passes that begin later."""
        key = derive_key(self.rules.seed, "rows", *track.name) if self.rules.shuffle else None
        cursor = cursor or Cursor.beginning(0, track)
        shape = cursor.rows, track.run_rows, cursor.lanes, cursor.recuts
        return PassOrder(key, *shape, cursor.numbering, cursor.clumped)

    @cached_property
    def epoch_length(self) -> int:
        return sum(self._steps(self._cursors_in(self.epoch + 1)))

    @cached_property
    def first_epoch(self) -> Epoch:
        return Epoch(self.epoch, self.epoch_start, self.start + sum(self._steps(self.cursors)))

    def epoch_at(self, step: int) -> Epoch:
        if step < self.first_epoch.stop:
            return self.first_epoch
        return self.numbered_epoch(
            self.epoch + 1 + (step - self.first_epoch.stop) // self.epoch_length
        )

    def numbered_epoch(self, number: int) -> Epoch:
        if number == self.epoch:
            return self.first_epoch
        stop = self.first_epoch.stop + (number - self.epoch) * self.epoch_length
        return Epoch(number, stop - self.epoch_length, stop)

    def short_steps(self, epoch: int) -> dict[int, int]:
        """The steps of `epoch` in this phase that are not full, each with its records."""
        schedule = self._epoch_schedule(epoch)
        takers = [pool.numbers for pool in schedule.pools] or [[n] for n in range(len(self.tracks))]
        found = {}
        for numbers in () if self.rules.drop_last else filter(None, takers):
            full, rest = divmod(
                sum(schedule.left[n] for n in numbers), self.tracks[numbers[0]].batch
            )
            if rest:
                found[schedule.step_of(numbers[0], full)] = rest
        return found

    def schedule_at(self, step: int) -> PhaseSchedule:
        if not self.rules.endless:
            return self._epoch_schedule(self.epoch_at(step).number)
        pools, schedule = self._pools(self.weights, self.left, 0), self.mixing.schedule()
        return PhaseSchedule(
            self.start, None, self.tracks, self.cursors, self.left, pools, schedule
        )

    def totals_at(self, step: int) -> Totals:
        """What this phase draws before `step`."""
        schedule = self.schedule_at(step)
        turns, records = schedule.turns_at(step), schedule.taken_at(step)
        if not self.rules.endless and (epochs := self.epoch_at(step).number - self.epoch):
            first, later = self.totals_in(self.epoch), self.totals_in(self.epoch + 1)
            turns = turns + first.turns + (epochs - 1) * later.turns
            records = records + first.records + (epochs - 1) * later.records
        return Totals(turns, records)

    def totals_in(self, epoch: int) -> Totals:
        """What this phase draws in all of `epoch`."""
        schedule, stop = self._epoch_schedule(epoch), self.numbered_epoch(epoch).stop
        return Totals(schedule.turns_at(stop), schedule.taken_at(stop))

    def cursors_at(self, step: int) -> list[Cursor]:
        schedule = self.schedule_at(step)
        taken = schedule.taken_at(step)
        if schedule.stop is not None:  # A finished pass waits at its end for the next epoch.
            turns = schedule.turns_at(step)
            is_finished = (turns > 0) & (turns == schedule.turns_at(schedule.stop))
            taken = np.where(is_finished, schedule.left, taken)
        return list(map(self._advanced, self.tracks, schedule.cursors, taken.tolist()))

    def followed_by(self, step: int, tracks: Sequence[Track], fate: Fate) -> "Phase":
        """The phase that draws `tracks` from `step` on, each from where it stands."""
        places = {t.name: (t, c) for t, c in zip(self.tracks, self.cursors_at(step), strict=True)}
        cursors = [
            self._moved(*place, track, fate)
            if (place := places.pop(track.name, None))
            else Cursor.beginning(0, track)
            for track in tracks
        ]
        resting = [
            track._replace(weight=0) if track.weight else track for track, _ in places.values()
        ]
        cursors += [cursor for _, cursor in places.values()]
        epoch, began = (0, 0) if self.rules.endless else self.epoch_at(step)[:2]
        phase = Phase(self.rules, step, (*tracks, *resting), tuple(cursors), epoch, began)
        if self.rules.mix != "record":
            return phase
        owed = self._records_owed_at(step)
        return replace(phase, owed_records=tuple(owed.get(t.name, 0) for t in phase.tracks))

    @cached_property
    def _buckets(self) -> dict[str | None, list[int]]:
        """The tracks that have each bucket, in the order of their sources' names."""
        buckets: dict[str | None, list[int]] = {track.bucket: [] for track in self.tracks}
        for number, track in sorted(enumerate(self.tracks), key=lambda pair: pair[1].source):
            buckets[track.bucket].append(number)
        return buckets

    @property
    def _names(self) -> list[Name]:
        """Those of the takers of steps, which are the pooled buckets or else the tracks."""
        if self.is_pooled:
            return [("", bucket or "") for bucket in self._buckets]
        return [(track.source, track.bucket or "") for track in self.tracks]

    def _by_taker(self, by_track: list[int]) -> list[int]:
        if not self.is_pooled:
            return by_track
        return [sum(by_track[n] for n in numbers) for numbers in self._buckets.values()]

    def _pools(self, weights: Sequence[int], left: Sequence[int], epoch: int) -> list[PooledBucket]:
        if self.owed_records is None:
            return []
        pools = []
        for own in self._buckets.values():
            numbers = [n for n in own if weights[n]]
            # In a fixed order, drop_last would drop the same sources of one record in each epoch.
            ties = hashed(derive_key(self.rules.seed, "ties", epoch), np.arange(len(numbers)))
            quotas = Quotas.by_weight(
                [weights[n] for n in numbers],
                [self.owed_records[n] for n in numbers],
                ties.tolist() if self.rules.shuffle else numbers,
            )
            batch = self.tracks[(numbers or own)[0]].batch
            own_left = np.array([left[n] for n in numbers], np.int64)
            pools.append(PooledBucket(numbers, batch, quotas, own_left))
        return pools

    def _records_owed_at(self, step: int) -> dict[PartitionName, int]:
        if self.owed_records is None or not self.rules.endless:
            return {}
        schedule, owed = self.schedule_at(step), list(self.owed_records)
        turns = schedule.turns_at(step).tolist()
        for pool in (pool for pool in schedule.pools if pool.numbers):
            slots = turns[pool.numbers[0]] * pool.batch
            total = sum(self.weights[n] for n in pool.numbers)
            for number, quota in zip(pool.numbers, pool.quotas.at(slots).tolist(), strict=True):
                owed[number] += slots * ONE * self.weights[number] // total - quota * ONE
        return {track.name: amount for track, amount in zip(self.tracks, owed, strict=True)}

    def _cursors_in(self, epoch: int) -> list[Cursor]:
        pairs = zip(self.tracks, self.cursors, strict=True)
        return [_epochs_later(track, cursor, epoch - self.epoch) for track, cursor in pairs]

    def _rows_left(self, cursors: Sequence[Cursor]) -> list[int]:
        pairs = zip(self.tracks, cursors, strict=True)
        return [cursor.rows - cursor.offset if track.weight else 0 for track, cursor in pairs]

    def _steps(self, cursors: Sequence[Cursor]) -> list[int]:
        """In a finite job, each taker's steps from `cursors` to the end of their epoch."""
        batches = [track.batch for track in self.tracks]
        if self.is_pooled:  # A track that rests may have had another size.
            drawn = {track.bucket: track.batch for track in self.drawn}
            batches = [drawn.get(bucket, 1) for bucket in self._buckets]
        pairs = zip(self._by_taker(self._rows_left(cursors)), batches, strict=True)
        return [rows // size if self.rules.drop_last else -(-rows // size) for rows, size in pairs]

    def _epoch_schedule(self, number: int) -> PhaseSchedule:
        cursors, epoch = self._cursors_in(number), self.numbered_epoch(number)
        steps, left = self._steps(cursors), self._rows_left(cursors)
        start, length = max(self.start, epoch.start), sum(steps)
        schedule: Schedule | InTurn
        if self.rules.shuffle:
            key, window = derive_key(self.rules.seed, "epoch", number), self.rules.window
            schedule = Schedule(key, self._names, steps, length, origin=start, window=window)
        else:
            schedule = InTurn(steps, start)
        pools = self._pools(left, left, number)
        return PhaseSchedule(start, start + length, self.tracks, cursors, left, pools, schedule)

    def _advanced(self, track: Track, cursor: Cursor, records: int) -> Cursor:
        if not records:
            return cursor
        offset = cursor.offset + records
        if offset < cursor.rows or not self.rules.endless:
            return cursor.at(offset)
        passes, offset = divmod(offset - cursor.rows, track.rows)
        return Cursor.beginning(cursor.pass_number + 1 + passes, track).at(offset)

    def _moved(self, old: Track, cursor: Cursor, new: Track, fate: Fate) -> Cursor:
        """`cursor`, for a phase that draws `new` in place of `old`."""
        if not cursor.offset:
            return Cursor.beginning(cursor.pass_number, new)
        if (old.rows, old.fingerprint) != (new.rows, new.fingerprint):
            found = fate(new.name, cursor.numbering)
            if found == "emptied" and self.rules.endless:
                return Cursor.beginning(cursor.pass_number + 1, new)
            if found == "emptied":
                cursor = cursor.at(cursor.rows)
            if found == "same":
                cursor = cursor._replace(numbering=new.numbering)
        return cursor.relaned(old, new, pooled=self.rules.mix == "record")


def weights_by_source(tracks: Iterable[Track]) -> Counter[str]:
    weights = Counter[str]()
    for track in tracks:
        weights[track.source] += track.weight
    return weights


def partition_label(name: PartitionName) -> str:
    """A partition as the subject of a message."""
    source, bucket = name
    return f"Source {source!r}" if bucket is None else f"Bucket {bucket!r} of {source!r}"


def _epochs_later(track: Track, cursor: Cursor, epochs: int) -> Cursor:
    if not track.weight:
        epochs = min(epochs, int(cursor.offset == cursor.rows))
    return Cursor.beginning(cursor.pass_number + epochs, track) if epochs else cursor
