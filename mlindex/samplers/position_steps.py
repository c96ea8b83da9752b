"""What the samplers of positions share: dealing each epoch's order out to the ranks."""

from abc import abstractmethod
from collections.abc import Callable, Generator, Iterable, Mapping, Sized
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from mlindex.errors import ArgumentError, StateError, whole_number
from mlindex.index.root import Root
from mlindex.order.hashing import Ints, hashed
from mlindex.order.permutation import permute
from mlindex.order.phase import Epoch
from mlindex.samplers import guards
from mlindex.samplers.ranks import Ranks
from mlindex.samplers.steps import Steps, require_same

Order = Callable[[Ints], Ints]  # From places in an epoch to positions in the dataset.

_CHUNK = 2048


class EpochPlace(NamedTuple):
    """Before `step`, the ranks have taken `taken` items of `epoch`. It goes on with `ranks`."""

    step: int
    epoch: int
    taken: int
    ranks: int


@dataclass(frozen=True)
class EpochProgress:
    """How far into which epoch a step is, in a job whose number of ranks may have changed.

    A step gives each rank one item. `starts` are the job's beginning and each change of ranks.
    `steps_left(taken, ranks)` is how many more steps an epoch lasts.
    """

    starts: tuple[EpochPlace, ...]
    steps_left: Callable[[int, int], int]

    @classmethod
    def of(cls, ranks: int, steps_left: Callable[[int, int], int]) -> "EpochProgress":
        return cls((EpochPlace(0, 0, 0, ranks),), steps_left)

    def place(self, step: int) -> EpochPlace:
        start = next(start for start in reversed(self.starts) if start.step <= step)
        second_epoch = self.stop(start)
        if step < second_epoch:
            return start._replace(step=step, taken=start.taken + (step - start.step) * start.ranks)
        epochs, steps = divmod(step - second_epoch, self._epoch_steps(start.ranks))
        return EpochPlace(step, start.epoch + 1 + epochs, steps * start.ranks, start.ranks)

    def stop(self, place: EpochPlace) -> int:
        """The step at which the epoch of `place` ends."""
        if place.taken == 0:
            return place.step + self._epoch_steps(place.ranks)
        return place.step + self.steps_left(place.taken, place.ranks)

    def epoch_start(self, epoch: int) -> int:
        start = next(s for s in reversed(self.starts) if (s.epoch, s.taken) <= (epoch, 0))
        if epoch == start.epoch:
            return start.step
        return self.stop(start) + (epoch - start.epoch - 1) * self._epoch_steps(start.ranks)

    def going_on(self, step: int, ranks: int) -> "EpochProgress":
        """This job up to `step`, and from there on `ranks` ranks."""
        place = self.place(step)
        if place.ranks == ranks:
            return EpochProgress(tuple(s for s in self.starts if s.step <= step), self.steps_left)
        earlier = (start for start in self.starts if start.step < step)
        return EpochProgress((*earlier, place._replace(ranks=ranks)), self.steps_left)

    def saved(self, step: int) -> list[list[int]]:
        return [list(start) for start in self.starts if start.step <= step]

    def loaded(self, saved: Iterable[Iterable[int]]) -> "EpochProgress":
        starts = tuple(EpochPlace(*(whole_number("starts", n) for n in start)) for start in saved)
        if not starts or any(starts[0][:3]) or not all(start.ranks for start in starts):
            raise ArgumentError(f"starts cannot be {saved!r}")
        return EpochProgress(starts, self.steps_left)

    def _epoch_steps(self, ranks: int) -> int:
        # An empty epoch takes a step, which every rank sits out, so that epochs can be told apart.
        return max(1, self.steps_left(0, ranks))


class PaddingPosition(int):
    """A position that repeats another, so that its rank's share is as long as the others'."""


class PositionSteps(Steps[int]):
    """One position a step. Where shares are unequal, an epoch has the steps of the longest."""

    yields = "positions"
    resumes_by_epoch = True
    dataset: Sized | None = None
    _known_size: int | None = None
    _root: Root | None = None
    _for_any_order = "pass shuffle=True"

    def __init__(self, ranks: Ranks, padding: bool | None, /, **settings: Any) -> None:
        super().__init__(ranks, **settings)
        self.padding = None if padding is None else bool(padding)
        self.shard = ranks.share.rank
        self._progress = EpochProgress.of(ranks.num_replicas, self._steps_left)

    def bind(self, dataset: Sized) -> Self:
        if isinstance(dataset, str | bytes) or not isinstance(dataset, Sized):
            raise ArgumentError(
                f"dataset must be a dataset with a length, not {type(dataset).__name__}. "
                "range(n) stands in for one of n items."
            )
        self.dataset, self._known_size = dataset, len(dataset)
        # An Index has a root, and so has each of its sources.
        if isinstance(root := getattr(dataset, "root", None), Root):
            self._root, self.held_out = root, self.held_out or root.is_held_out
        return self

    @property
    def size(self) -> int:
        if self._known_size is None:
            raise ArgumentError("This sampler has no dataset yet. Call for_dataset(dataset).")
        return self._known_size

    @property
    def longest(self) -> int:
        return self._steps_left(0, self.ranks.num_replicas)

    def share(self, shard: int) -> int:
        """How many positions a rank yields in an epoch."""
        return len(self._places(shard, 0))

    def to_own(self, step: int) -> int:
        """`step`, counted in this rank's positions."""
        return self._recount(step, self.longest, self.share(self.shard))

    def from_own(self, count: int) -> int:
        return self._recount(count, self.share(self.shard), self.longest)

    def check_start(self) -> None:
        if self.dataset is not None and len(self.dataset) != self.size:
            raise ArgumentError(
                f"The dataset had {self.size:,} items when this sampler was made, and now has "
                f"{len(self.dataset):,}. Make a new sampler."
            )
        if self._root is not None and not self.shuffle:
            guards.refuse_lost_order(self._root, self._for_any_order)
        if self.padding is None and self.evaluates and (repeats := self._repeats()):
            guards.refuse_unchosen_padding(repeats, self.ranks.num_replicas)

    def items(self, step: int, stop: int | None) -> Generator[int, None, None]:
        place = self._progress.place(step)
        order, places = self._order(place.epoch), self._places(self.shard, place.taken)
        if self.padding and places and places[-1] >= self._real_places:
            yield from read_order(order, places[:-1])
            yield from map(PaddingPosition, read_order(order, places[-1:]))
        else:
            yield from read_order(order, places)

    def state(self, step: int) -> dict[str, Any]:
        progress = {"epoch": self._progress.place(step).epoch, "starts": self._progress.saved(step)}
        return {"dataset_length": self.size, "padding": self.padding} | self.settings | progress

    def restore(self, state: Mapping[str, Any], step: int) -> None:
        require_same(state, dataset_length=self.size, **self.settings)
        progress = self._progress.loaded(state["starts"])
        self._require_resumable(progress.place(step))
        self._progress = progress
        if self.padding is None and self.evaluates:
            self.padding = state.get("padding", True)  # Before it was saved, every job padded.

    def stand_at(self, step: int) -> None:
        self._require_resumable(self._progress.place(step))
        self._progress = self._progress.going_on(step, self.ranks.num_replicas)

    def epoch_at(self, step: int) -> Epoch:
        place = self._progress.place(step)
        return Epoch(place.epoch, self.epoch_start(place.epoch), self._progress.stop(place))

    def epoch_start(self, number: int) -> int:
        return self._progress.epoch_start(number)

    @abstractmethod
    def _order(self, epoch: int) -> Order: ...

    @property
    def _real_places(self) -> int:
        """The places from here on are padding."""
        return self.size

    def _repeats(self) -> int:
        """The positions that padding adds to an epoch, on all ranks."""
        return max(0, self.longest * self.ranks.num_replicas - self._real_places)

    def _steps_left(self, taken: int, ranks: int) -> int:
        return len(range(taken, self._real_places, ranks))

    def _places(self, shard: int, taken: int) -> range:
        """A rank's places in the epoch's order, once all ranks have taken `taken` in all."""
        ranks = self.ranks.num_replicas
        stop = taken + self._steps_left(taken, ranks) * ranks
        if self.padding is False:
            stop = min(stop, self._real_places)
        return range(taken + shard, stop, ranks)

    def _can_reshare(self) -> bool:
        """Whether the rest of an epoch can be dealt to another number of ranks."""
        return self.padding is not False

    def _require_resumable(self, place: EpochPlace) -> None:
        ranks = self.ranks.num_replicas
        if place.taken and place.ranks != ranks and not self._can_reshare():
            raise StateError(
                f"Step {place.step:,} is in the middle of an epoch with num_replicas="
                f"{place.ranks}, and this sampler has num_replicas={ranks}. Its shares depend on "
                "that number, which can change only between epochs."
            )

    def _recount(self, step: int, old_length: int, new_length: int) -> int:
        """The same place, counted in epochs of another length. An empty share counts as rank 0."""
        first = self._progress.starts[-1].step
        if step < first or not old_length or not new_length:
            return step
        epochs, steps = divmod(step - first, old_length)
        return first + epochs * new_length + steps


def passes(size: int, key: int | None) -> Order:
    """One trip through range(size) after another, each shuffled anew unless `key` is None."""

    def order(places: Ints) -> Ints:
        number, place = np.divmod(places, size)
        return place if key is None else permute(place, size, hashed(key, number))

    return order


def read_order(order: Order, places: range) -> Generator[int, None, None]:
    for first in range(0, len(places), _CHUNK):
        chunk = places[first : first + _CHUNK]
        yield from order(chunk.start + np.arange(len(chunk), dtype=np.int64) * chunk.step).tolist()
