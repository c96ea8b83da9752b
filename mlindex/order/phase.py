"""A phase: a stretch of steps in which the data, the weights and the batch sizes stay the same."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple, TypeAlias

from mlindex.order.debts import Debts, Mixing
from mlindex.order.hashing import Ints, derive_key
from mlindex.order.passes import Numbering, PassOrder, Recut
from mlindex.order.schedule import WINDOW, Dealt, InTurn, Name, Schedule

Mix: TypeAlias = Literal["batch", "rank", "record"]
PartitionName: TypeAlias = tuple[str, str | None]
# What has become of a partition's rows since they had this numbering. Appends leave it the same.
Fate: TypeAlias = Callable[[PartitionName, Numbering], Literal["same", "renumbered", "emptied"]]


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

    @property
    def name(self) -> PartitionName:
        return self.source, self.bucket

    @property
    def numbering(self) -> Numbering:
        return Numbering(self.rows, self.fingerprint)


class Cursor(NamedTuple):
    """Where a partition stands. A pass keeps the rows that it began with, and their numbers."""

    pass_number: int
    offset: int
    rows: int
    lanes: int
    numbering: Numbering
    recuts: tuple[Recut, ...] = ()

    @classmethod
    def beginning(cls, pass_number: int, track: Track) -> "Cursor":
        return cls(pass_number, 0, track.rows, track.lanes, track.numbering)

    def at(self, offset: int) -> "Cursor":
        return Cursor(self.pass_number, offset, self.rows, self.lanes, self.numbering, self.recuts)

    def relaned(self, old: Track, new: Track) -> "Cursor":
        """This cursor, with lanes that suit a phase that draws `new` in place of `old`."""
        # Too few lanes shuffle badly, and those of another batch size make all ranks read all runs.
        # Too many can wait for the next pass, so that shares that swing do not pile up recuts.
        unfit = self.lanes < new.lanes or (self.lanes != new.lanes and old.batch != new.batch)
        if not unfit or self.offset == self.rows:
            return self
        return self._replace(lanes=new.lanes, recuts=(*self.recuts, Recut(self.offset, self.lanes)))


class Epoch(NamedTuple):
    number: int
    start: int
    stop: int


@dataclass(frozen=True)
class PhaseSchedule:
    """The schedule of an endless phase, or of one epoch of a finite one, which ends at `stop`.

    `cursors` stand at `start`, and turns count from there.
    """

    start: int
    stop: int | None
    cursors: Sequence[Cursor]
    schedule: Schedule | InTurn

    def turns_at(self, step: int) -> Ints:
        """How often each track is drawn before `step`."""
        return self.schedule.counts(step) - self._turns_before

    def deal(self, steps: range, choosers: range = range(1)) -> Dealt:
        """See `Schedule.deal`."""
        before = self._turns_before
        drawn, turns = self.schedule.deal(steps, choosers)
        return Dealt(drawn, turns - before[drawn])

    @cached_property
    def _turns_before(self) -> Ints:
        return self.schedule.counts(self.start)


@dataclass(frozen=True)
class Phase:
    """`tracks` from step `start` on, with their `cursors` at that step.

    A track of weight 0 only keeps its place. In a finite job, `start` lies in epoch number `epoch`,
    which began at `epoch_start`.
    """

    rules: Rules
    start: int
    tracks: tuple[Track, ...]
    cursors: tuple[Cursor, ...]
    epoch: int = 0
    epoch_start: int = 0
    debts: Debts | None = None

    @classmethod
    def first(cls, rules: Rules, tracks: Sequence[Track]) -> "Phase":
        return cls(rules, 0, tuple(tracks), tuple(Cursor.beginning(0, track) for track in tracks))

    @property
    def drawn(self) -> list[Track]:
        return [track for track in self.tracks if track.weight]

    @property
    def mixing(self) -> Mixing:
        """How the phase deals its steps, if it is endless."""
        key = derive_key(self.rules.seed, self.rules.purpose)
        weights = [track.weight for track in self.tracks]
        one_chooser = self.rules.mix == "batch"
        return Mixing(
            key, self._names, weights, self.start, self.rules.window, one_chooser, self.debts
        )

    def pass_order(self, track: Track, cursor: Cursor | None = None) -> PassOrder:
        """The order of the pass that `cursor` is in, or else of the passes that begin later."""
        key = derive_key(self.rules.seed, "rows", *track.name) if self.rules.shuffle else None
        cursor = cursor or Cursor.beginning(0, track)
        return PassOrder(
            key, cursor.rows, track.run_rows, cursor.lanes, cursor.recuts, cursor.numbering
        )

    def steps_left(self, track: Track, cursor: Cursor) -> int:
        """In a finite job, the steps from `cursor` to the end of its pass."""
        full, rest = divmod(cursor.rows - cursor.offset, track.batch)
        return full + (rest > 0 and not self.rules.drop_last) if track.weight else 0

    @cached_property
    def epoch_length(self) -> int:
        return sum(self._pass_lengths)

    @cached_property
    def first_epoch(self) -> Epoch:
        left = sum(map(self.steps_left, self.tracks, self.cursors))
        return Epoch(self.epoch, self.epoch_start, self.start + left)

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

    def schedule_at(self, step: int) -> PhaseSchedule:
        if self.rules.endless:
            return PhaseSchedule(self.start, None, self.cursors, self.mixing.schedule())
        epoch = self.epoch_at(step)
        cursors = [
            _epochs_later(track, cursor, epoch.number - self.epoch)
            for track, cursor in zip(self.tracks, self.cursors, strict=True)
        ]
        steps = list(map(self.steps_left, self.tracks, cursors))
        start, length = max(self.start, epoch.start), sum(steps)
        schedule: Schedule | InTurn
        if self.rules.shuffle:
            key, window = derive_key(self.rules.seed, "epoch", epoch.number), self.rules.window
            schedule = Schedule(key, self._names, steps, length, origin=start, window=window)
        else:
            schedule = InTurn(steps, start)
        return PhaseSchedule(start, start + length, cursors, schedule)

    def turns_at(self, step: int) -> Ints:
        """How often each track is drawn in this phase before `step`."""
        turns = self.schedule_at(step).turns_at(step)
        if not self.rules.endless and (epochs := self.epoch_at(step).number - self.epoch):
            turns += list(map(self.steps_left, self.tracks, self.cursors))
            turns += [(epochs - 1) * steps for steps in self._pass_lengths]
        return turns

    def cursors_at(self, step: int) -> list[Cursor]:
        schedule = self.schedule_at(step)
        turns = schedule.turns_at(step).tolist()
        return list(map(self._advanced, self.tracks, schedule.cursors, turns))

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
        return Phase(self.rules, step, (*tracks, *resting), tuple(cursors), epoch, began)

    @property
    def _pass_lengths(self) -> list[int]:
        return [self.steps_left(track, Cursor.beginning(0, track)) for track in self.tracks]

    @property
    def _names(self) -> list[Name]:
        return [(track.source, track.bucket or "") for track in self.tracks]

    def _advanced(self, track: Track, cursor: Cursor, turns: int) -> Cursor:
        if not turns:
            return cursor
        offset = cursor.offset + turns * track.batch
        if not self.rules.endless:  # A finished pass waits at its end for the next epoch.
            return cursor.at(cursor.rows if turns == self.steps_left(track, cursor) else offset)
        if offset < cursor.rows:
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
        return cursor.relaned(old, new)


def partition_label(name: PartitionName) -> str:
    """A partition as the subject of a message."""
    source, bucket = name
    return f"Source {source!r}" if bucket is None else f"Bucket {bucket!r} of {source!r}"


def _epochs_later(track: Track, cursor: Cursor, epochs: int) -> Cursor:
    if not track.weight:
        epochs = min(epochs, int(cursor.offset == cursor.rows))
    return Cursor.beginning(cursor.pass_number + epochs, track) if epochs else cursor
