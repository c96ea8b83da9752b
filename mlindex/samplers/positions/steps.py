"""Dealing each epoch's order of a dataset's positions out to the ranks."""

from abc import abstractmethod
from collections.abc import Callable, Generator, Mapping, Sized
from typing import Any

import numpy as np

from mlindex.errors import ArgumentError, StateError
from mlindex.order.hashing import Ints, hashed
from mlindex.order.permutation import permute
from mlindex.order.phase import Epoch
from mlindex.samplers.positions.progress import Place, Progress
from mlindex.samplers.ranks import Ranks
from mlindex.samplers.steps import Steps, require_same

Order = Callable[[Ints], Ints]  # From places in an epoch to positions in the dataset.

_CHUNK = 2048


class PositionSteps(Steps[int]):
    """One position a step. Where shares are unequal, an epoch has the steps of the longest."""

    yields = "positions"
    follows_seek = False
    resumes_by_epoch = True

    def __init__(self, dataset: Sized | None, ranks: Ranks) -> None:
        super().__init__(ranks)
        self.bind(dataset)
        self.shard = 0 if ranks.alone else ranks.rank
        self._progress = Progress((Place(0, 0, 0, ranks.num_replicas),), self._steps_left)

    def bind(self, dataset: Sized | None) -> None:
        self.dataset = dataset
        self._known_size = None if dataset is None else size_of(dataset)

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
        return self.longest

    def to_own(self, step: int) -> int:
        """`step`, counted in this rank's positions."""
        return self._recount(step, self.longest, self.share(self.shard))

    def from_own(self, count: int) -> int:
        return self._recount(count, self.share(self.shard), self.longest)

    def items(self, step: int, stop: int | None) -> Generator[int, None, None]:
        if self.dataset is not None and len(self.dataset) != self.size:
            raise ArgumentError(
                f"The dataset had {self.size:,} items when this sampler was made, and now has "
                f"{len(self.dataset):,}. Make a new sampler."
            )
        place = self._progress.place(step)
        return read_order(self._order(place.epoch), self._places(place.taken))

    def state(self, step: int) -> dict[str, Any]:
        progress = {"epoch": self._progress.place(step).epoch, "starts": self._progress.saved(step)}
        return {"dataset_length": self.size} | self._settings() | progress

    def restore(self, state: Mapping[str, Any], step: int) -> None:
        require_same(state, dataset_length=self.size, **self._settings())
        progress = self._progress.loaded(state["starts"])
        self._require_resumable(progress.place(step))
        self._progress = progress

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

    @abstractmethod
    def _settings(self) -> dict[str, Any]:
        """What a state must agree on, besides the dataset's length."""

    def _steps_left(self, taken: int, ranks: int) -> int:
        return max(0, -((taken - self.size) // ranks))

    def _places(self, taken: int) -> range:
        """This rank's places in the epoch's order, once all ranks have taken `taken` in all."""
        ranks = self.ranks.num_replicas
        return range(taken + self.shard, taken + self._steps_left(taken, ranks) * ranks, ranks)

    def _can_reshare(self) -> bool:
        """Whether the rest of an epoch can be dealt to another number of ranks."""
        return True

    def _require_resumable(self, place: Place) -> None:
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


def size_of(dataset: Any) -> int:
    if isinstance(dataset, str | bytes) or not isinstance(dataset, Sized):
        raise ArgumentError(
            f"dataset must be a dataset with a length, not {type(dataset).__name__}. "
            "range(n) stands in for one of n items."
        )
    return len(dataset)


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
