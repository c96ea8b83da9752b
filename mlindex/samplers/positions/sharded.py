"""What the samplers of positions in a dataset share."""

from abc import abstractmethod
from collections.abc import Callable, Generator, Mapping, Sized
from typing import Any

import numpy as np

from mlindex.errors import ArgumentError, StateError, whole_number
from mlindex.order.hashing import Ints, hashed
from mlindex.order.permutation import permute
from mlindex.order.phase import Epoch
from mlindex.samplers.base import BaseSampler
from mlindex.samplers.epochs import EpochSampler
from mlindex.samplers.positions.progress import Place, Progress
from mlindex.samplers.ranks import Ranks
from mlindex.samplers.stepped import require_same

Order = Callable[[Ints], Ints]  # From places in an epoch to positions in the dataset.

_CHUNK = 2048


class PositionSampler(EpochSampler[int], BaseSampler[int]):
    """Deals each epoch's order out to the ranks, one position a step.

    Where shares are unequal, a state counts the steps of the longest, so that it suits every rank.
    `step`, `seek` and `state_dict(step)` count the positions of this rank.
    """

    def __init__(self, dataset: Sized | None, ranks: Ranks) -> None:
        super().__init__(ranks)
        self.dataset = dataset
        self._known_size = None if dataset is None else size_of(dataset)
        self._shard = 0 if ranks.alone else ranks.rank
        self._progress = Progress((Place(0, 0, 0, ranks.num_replicas),), self._steps_left)

    @property
    def num_samples(self) -> int:
        """The positions that this rank yields in an epoch."""
        return len(self)

    @property
    def total_size(self) -> int:
        """The positions that all ranks yield in an epoch, padding included."""
        return sum(self._share(shard) for shard in range(self.num_replicas))

    @property
    def step(self) -> int:
        """How many positions this rank has handed out, in all epochs. It does not count batches."""
        return self._recount(self._step, self._longest, len(self))

    def __len__(self) -> int:
        return self._share(self._shard)

    def seek(self, step: int) -> None:
        super().seek(self._common_step(step))

    def state_dict(self, step: int | None = None) -> dict[str, Any]:
        return super().state_dict(None if step is None else self._common_step(step))

    @abstractmethod
    def _order(self, epoch: int) -> Order: ...

    @abstractmethod
    def _settings(self) -> dict[str, Any]:
        """What a state must agree on, besides the dataset's length."""

    def _steps_left(self, taken: int, ranks: int) -> int:
        return max(0, -((taken - self._size) // ranks))

    def _share(self, shard: int) -> int:
        """How many positions a rank yields in an epoch."""
        return self._longest

    def _places(self, taken: int) -> range:
        """This rank's places in the epoch's order, once all ranks have taken `taken` in all."""
        ranks = self.num_replicas
        return range(taken + self._shard, taken + self._steps_left(taken, ranks) * ranks, ranks)

    def _can_reshare(self) -> bool:
        """Whether the rest of an epoch can be dealt to another number of ranks."""
        return True

    @property
    def _size(self) -> int:
        if self._known_size is None:
            raise ArgumentError("This sampler has no dataset yet. Call for_dataset(dataset).")
        return self._known_size

    @property
    def _longest(self) -> int:
        return self._steps_left(0, self.num_replicas)

    def _items_from(self, step: int, stop: int | None) -> Generator[int, None, None]:
        if self.dataset is not None and len(self.dataset) != self._size:
            raise ArgumentError(
                f"The dataset had {self._size:,} items when this sampler was made, and now has "
                f"{len(self.dataset):,}. Make a new sampler."
            )
        place = self._progress.place(step)
        if step != stop:
            yield from read_order(self._order(place.epoch), self._places(place.taken))

    def _state(self, step: int) -> dict[str, Any]:
        progress = {"epoch": self._progress.place(step).epoch, "starts": self._progress.saved(step)}
        return {"dataset_length": self._size} | self._settings() | progress

    def _restore(self, state: Mapping[str, Any], step: int) -> None:
        require_same(state, dataset_length=self._size, **self._settings())
        progress = self._progress.loaded(state["starts"])
        self._require_resumable(progress.place(step))
        self._progress = progress

    def _require_resumable(self, place: Place) -> None:
        if place.taken and place.ranks != self.num_replicas and not self._can_reshare():
            raise StateError(
                f"Step {place.step:,} is in the middle of an epoch with num_replicas="
                f"{place.ranks}, and this sampler has num_replicas={self.num_replicas}. Its "
                "shares depend on that number, which can change only between epochs."
            )

    def _stand_at(self, step: int) -> None:
        self._require_resumable(self._progress.place(step))
        self._progress = self._progress.going_on(step, self.num_replicas)
        super()._stand_at(step)

    def _epoch_at(self, step: int) -> Epoch:
        place = self._progress.place(step)
        return Epoch(place.epoch, self._epoch_start(place.epoch), self._progress.stop(place))

    def _epoch_start(self, number: int) -> int:
        return self._progress.epoch_start(number)

    def _common_step(self, step: int) -> int:
        return self._recount(whole_number("step", step), len(self), self._longest)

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
