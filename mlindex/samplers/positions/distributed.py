"""torch's DistributedSampler, with MindSpore's options, a state and a lazy order."""

from collections.abc import Sized
from numbers import Integral
from typing import Any, Self

from mlindex.errors import ArgumentError, whole_number
from mlindex.order.hashing import derive_key
from mlindex.samplers.optional_torch import AlreadySharded, require_torch
from mlindex.samplers.positions.sharded import Order, PositionSampler, passes, size_of
from mlindex.samplers.ranks import find_ranks


class DistributedSampler(PositionSampler, AlreadySharded):
    """Yields exactly the indices of torch's sampler. Call `set_epoch` for each new order.

    Args:
        dataset: Anything with a length. If left out, bind it with `for_dataset`.
        num_replicas: The size of the data-parallel group. By default it is detected.
        rank: This process in that group. By default it is detected.
        shuffle: Whether each epoch has a random order.
        seed: Decides the orders. It must be the same on every rank.
        drop_last: Whether to even the shares out by dropping items instead of repeating some.
        num_samples: The most indices that a rank yields in an epoch.
        offset: The rank that gets the first item. Any but the default, -1, turns padding off,
            except that a rank with no item gets one.
        lazy: Whether to shuffle in constant time and memory, into another order than torch's.
        num_shards: MindSpore's name for `num_replicas`.
        shard_id: MindSpore's name for `rank`.
    """

    _state_kind = "distributed"
    _repeats_epoch = True

    def __init__(
        self,
        dataset: Sized | None = None,
        num_replicas: int | None = None,
        rank: int | None = None,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
        *,
        num_samples: int | None = None,
        offset: int = -1,
        lazy: bool = False,
        num_shards: int | None = None,
        shard_id: int | None = None,
    ) -> None:
        if isinstance(dataset, Integral):
            raise ArgumentError(
                f"The first argument is the dataset, not a number ({dataset}). Pass MindSpore's "
                "num_shards and shard_id by keyword, or range(n) for a dataset of n items."
            )
        ranks = find_ranks(
            _either("rank", rank, "shard_id", shard_id),
            _either("num_replicas", num_replicas, "num_shards", num_shards),
        )
        super().__init__(dataset, ranks)
        self.shuffle, self.drop_last, self.lazy = bool(shuffle), bool(drop_last), bool(lazy)
        self.seed, self.offset = (
            whole_number("seed", seed, None),
            whole_number("offset", offset, -1),
        )
        self._cap = None if num_samples is None else whole_number("num_samples", num_samples, 1)
        if self.offset > self.num_replicas:
            raise ArgumentError(
                f"offset must be at most the number of ranks ({self.num_replicas}), not {offset}."
            )
        if self.shuffle and not self.lazy:
            require_torch("DistributedSampler without lazy=True")

    def for_dataset(self, dataset: Sized) -> Self:
        """Bind the dataset that the constructor was not given, and return this sampler."""
        if self.dataset is not None and self.dataset is not dataset:
            raise ArgumentError("This sampler already has a dataset. Make one for each dataset.")
        if self.dataset is None:
            self.dataset, self._known_size = dataset, size_of(dataset)
        return self

    def _order(self, epoch: int) -> Order:
        size, seed = self._size, self._ranks.stream_seed(self.seed)
        if self.shuffle and not self.lazy:
            torch = require_torch("DistributedSampler without lazy=True")
            generator = torch.Generator().manual_seed((seed + epoch) % 2**64)
            order = torch.randperm(size, generator=generator, device="cpu").numpy()
            return lambda places: order[places % size]
        one_pass = passes(size, derive_key(seed, "distributed", epoch) if self.shuffle else None)
        return lambda places: one_pass(places % size)

    def _settings(self) -> dict[str, Any]:
        names = ("seed", "shuffle", "drop_last", "offset", "lazy")
        return {name: getattr(self, name) for name in names} | {"num_samples": self._cap}

    def _steps_left(self, taken: int, ranks: int) -> int:
        size = self._size if self._cap is None else min(self._size, self._cap * ranks)
        return max(0, (size - taken + (0 if self.drop_last else ranks - 1)) // ranks)

    def _share(self, shard: int) -> int:
        if self.offset < 0:
            return self._longest
        unpadded = range((shard - self.offset) % self.num_replicas, self._size, self.num_replicas)
        return min(self._longest, max(1, len(unpadded)))

    def _places(self, taken: int) -> range:
        if self.offset < 0:
            return super()._places(taken)
        ranks = self.num_replicas
        return range(taken + (self._shard - self.offset) % ranks, len(self) * ranks, ranks)

    def _can_reshare(self) -> bool:
        return self.offset < 0 and self._cap is None


def _either(name: str, value: int | None, alias: str, aliased: int | None) -> int | None:
    if aliased is None:
        return value
    if value not in (None, whole_number(alias, aliased)):
        raise ArgumentError(f"{alias} is another name for {name}, but got {aliased} and {value}.")
    return aliased
