"""A phase: a stretch of steps in which the data, the weights and the batch sizes stay the same."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple, TypeAlias

from mlindex.order.hashing import Ints, derive_key
from mlindex.order.passes import PassOrder, Recut
from mlindex.order.schedule import InTurn, Schedule

Mix: TypeAlias = Literal["batch", "rank", "record"]
PartitionName: TypeAlias = tuple[str, str | None]


class Rules(NamedTuple):
    """What stays the same for a whole run."""

    seed: int
    mix: Mix = "batch"
    shuffle: bool = True
    endless: bool = True
    drop_last: bool = False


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


class Cursor(NamedTuple):
    """Where a partition stands. A pass keeps the rows that it began with."""

    pass_number: int
    offset: int
    rows: int
    lanes: int
    recuts: tuple[Recut, ...] = ()

    @classmethod
    def beginning(cls, pass_number: int, track: Track) -> "Cursor":
        return cls(pass_number, 0, track.rows, track.lanes)

    def moved(self, old: Track, new: Track) -> "Cursor":
        """This cursor, for a phase that draws `new` in place of `old`."""
        if not self.offset:
            return Cursor.beginning(self.pass_number, new)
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
class Leg:
    """Steps from `start` on that follow one schedule, and the cursors at `start`.

    That is all of an endless phase, and one epoch of a finite one. The schedule's step 0 is the
    run's step `origin`. Its `length` is None if it is endless.
    """

    start: int
    origin: int
    length: int | None
    schedule: Schedule | InTurn
    cursors: Sequence[Cursor]

    @cached_property
    def turns_before(self) -> Ints:
        """The turns that the schedule deals before `start`, which this leg does not take."""
        return self.schedule.counts(self.start - self.origin)

    def turns_at(self, step: int) -> Ints:
        """How often each track is drawn in this leg before `step`."""
        return self.schedule.counts(step - self.origin) - self.turns_before


@dataclass(frozen=True)
class Phase:
    """`tracks` from step `start` on, with their `cursors` at that step.

    A track of weight 0 only keeps its place. In a finite run, `start` lies in epoch number `epoch`,
    which began at `epoch_start`.
    """

    rules: Rules
    start: int
    tracks: tuple[Track, ...]
    cursors: tuple[Cursor, ...]
    epoch: int = 0
    epoch_start: int = 0

    def pass_order(self, track: Track, cursor: Cursor | None = None) -> PassOrder:
        """The order of the pass that `cursor` is in, or else of the passes that begin later."""
        key = derive_key(self.rules.seed, "rows", *track.name) if self.rules.shuffle else None
        cursor = cursor or Cursor.beginning(0, track)
        return PassOrder(key, cursor.rows, track.run_rows, cursor.lanes, cursor.recuts)

    def steps_left(self, track: Track, cursor: Cursor) -> int:
        """In a finite run, the steps from `cursor` to the end of its pass."""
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

    def leg_at(self, step: int) -> Leg:
        if self.rules.endless:
            return self._endless_leg
        epoch = self.epoch_at(step)
        cursors = [
            _epochs_later(track, cursor, epoch.number - self.epoch)
            for track, cursor in zip(self.tracks, self.cursors, strict=True)
        ]
        steps = list(map(self.steps_left, self.tracks, cursors))
        start = max(self.start, epoch.start)
        schedule: Schedule | InTurn
        if self.rules.shuffle:
            key = derive_key(self.rules.seed, "epoch", epoch.number)
            schedule = Schedule(key, self._names, steps, sum(steps))
        else:
            schedule = InTurn(steps)
        return Leg(start, start, sum(steps), schedule, cursors)

    def turns_at(self, step: int) -> Ints:
        """How often each track is drawn in this phase before `step`."""
        leg = self.leg_at(step)
        turns = leg.turns_at(step)
        if not self.rules.endless and (epochs := self.epoch_at(step).number - self.epoch):
            turns += list(map(self.steps_left, self.tracks, self.cursors))
            turns += [(epochs - 1) * steps for steps in self._pass_lengths]
        return turns

    def cursors_at(self, step: int) -> list[Cursor]:
        leg = self.leg_at(step)
        return list(map(self._advanced, self.tracks, leg.cursors, leg.turns_at(step).tolist()))

    def followed_by(self, step: int, tracks: Sequence[Track]) -> "Phase":
        """The phase that draws `tracks` from `step` on, each from where it stands."""
        places = {t.name: (t, c) for t, c in zip(self.tracks, self.cursors_at(step), strict=True)}
        cursors = []
        for track in tracks:
            old, cursor = places.pop(track.name, (track, Cursor.beginning(0, track)))
            cursors.append(cursor.moved(old, track))
        resting = [track._replace(weight=0) for track, _ in places.values()]
        cursors += [cursor for _, cursor in places.values()]
        epoch = () if self.rules.endless else self.epoch_at(step)[:2]
        return Phase(self.rules, step, (*tracks, *resting), tuple(cursors), *epoch)

    @cached_property
    def _endless_leg(self) -> Leg:
        # Windows count from the run's step 0, not the phase's. If every change of weights began
        # the count again, a small source would never fall due.
        weights = [track.weight for track in self.tracks]
        schedule = Schedule(derive_key(self.rules.seed, "mix"), self._names, weights)
        return Leg(self.start, 0, None, schedule, self.cursors)

    @property
    def _pass_lengths(self) -> list[int]:
        return [self.steps_left(track, Cursor.beginning(0, track)) for track in self.tracks]

    @property
    def _names(self) -> list[tuple[str, str]]:
        return [(track.source, track.bucket or "") for track in self.tracks]

    def _advanced(self, track: Track, cursor: Cursor, turns: int) -> Cursor:
        offset = cursor.offset + turns * track.batch
        if not self.rules.endless:  # A finished pass waits at its end for the next epoch.
            finished = turns > 0 and turns == self.steps_left(track, cursor)
            return cursor._replace(offset=cursor.rows if finished else offset)
        if offset < cursor.rows:
            return cursor._replace(offset=offset)
        passes, offset = divmod(offset - cursor.rows, track.rows)
        return Cursor(cursor.pass_number + 1 + passes, offset, track.rows, track.lanes)


def _epochs_later(track: Track, cursor: Cursor, epochs: int) -> Cursor:
    if not track.weight:
        epochs = min(epochs, int(cursor.offset == cursor.rows))
    return Cursor.beginning(cursor.pass_number + epochs, track) if epochs else cursor
