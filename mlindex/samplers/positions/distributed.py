"""torch's DistributedSampler, with MindSpore's options, a state and a lazy order."""

import os
from collections.abc import Sized
from numbers import Integral
from typing import Any, Self

from mlindex.errors import ArgumentError, whole_number
from mlindex.order.hashing import derive_key
from mlindex.samplers.mistakes import explains_unknown_arguments
from mlindex.samplers.optional_torch import AlreadySharded, require_torch
from mlindex.samplers.positions.sampler import Order, PositionSampler, PositionSteps, passes
from mlindex.samplers.ranks import find_ranks
from mlindex.samplers.stepped import Setting
from mlindex.wording import in_bytes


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
        padding: Whether a short share ends with a repeat, so that all have the same length. By
            default it does in training. An evaluation that would need it raises until you choose.
        check_ranks: Whether to check at the first batch that all ranks have the same settings.
        num_shards: MindSpore's name for `num_replicas`.
        shard_id: MindSpore's name for `rank`.
    """

    shuffle, seed, drop_last, offset, lazy = (Setting() for _ in range(5))

    @explains_unknown_arguments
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
        padding: bool | None = None,
        check_ranks: bool = True,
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
            check_ranks=check_ranks,
        )
        steps = _DistributedSteps(
            ranks,
            padding,
            shuffle=bool(shuffle),
            seed=whole_number("seed", seed, None),
            drop_last=bool(drop_last),
            num_samples=None
            if num_samples is None
            else whole_number("num_samples", num_samples, 1),
            offset=whole_number("offset", offset, -1),
            lazy=bool(lazy),
        )
        super().__init__(steps if dataset is None else steps.bind(dataset))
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
            self._steps.bind(dataset)
        return self


class _DistributedSteps(PositionSteps):
    kind = "distributed"
    repeats_epoch = True
    seed: int
    drop_last: bool
    num_samples: int | None
    offset: int
    lazy: bool

    def share(self, shard: int) -> int:
        if self.offset < 0:
            return super().share(shard)
        ranks = self.ranks.num_replicas
        unpadded = range((shard - self.offset) % ranks, self.size, ranks)
        return min(self.longest, max(1, len(unpadded)))

    def check_start(self) -> None:
        if self.padding and self.offset >= 0:
            raise ArgumentError(f"offset={self.offset} turns padding off. Leave it out to pad.")
        super().check_start()

    def _repeats(self) -> int:
        return super()._repeats() if self.offset < 0 else 0

    def _order(self, epoch: int) -> Order:
        size, seed = self.size, self.ranks.stream_seed(self.seed)
        if self.shuffle and not self.lazy:
            order = _torch_order(size, (seed + epoch) % 2**64)
            return lambda places: order[places % size]
        one_pass = passes(size, derive_key(seed, "distributed", epoch) if self.shuffle else None)
        return lambda places: one_pass(places % size)

    def _steps_left(self, taken: int, ranks: int) -> int:
        size = self.size if self.num_samples is None else min(self.size, self.num_samples * ranks)
        return max(0, (size - taken + (0 if self.drop_last else ranks - 1)) // ranks)

    def _places(self, taken: int) -> range:
        if self.offset < 0:
            return super()._places(taken)
        ranks = self.ranks.num_replicas
        first = taken + (self.shard - self.offset) % ranks
        return range(first, self.share(self.shard) * ranks, ranks)

    def _can_reshare(self) -> bool:
        return super()._can_reshare() and self.offset < 0 and self.num_samples is None


def _torch_order(size: int, seed: int) -> Any:
    torch = require_torch("DistributedSampler without lazy=True")
    too_large = ArgumentError(
        f"torch's order of {size:,} items takes {in_bytes(8 * size)} on each rank, which this "
        "machine does not have. Pass lazy=True, which shuffles in constant memory."
    )
    # Linux may grant the memory and then kill the process that fills it, so ask first.
    sysconf = getattr(os, "sysconf", None)
    if sysconf and 8 * size > sysconf("SC_PHYS_PAGES") * sysconf("SC_PAGE_SIZE"):
        raise too_large
    generator = torch.Generator().manual_seed(seed)
    try:
        return torch.randperm(size, generator=generator, device="cpu").numpy()
    except RuntimeError as error:  # Its allocator raises nothing more specific.
        raise too_large from error


def _either(name: str, value: int | None, alias: str, aliased: int | None) -> int | None:
    if aliased is None:
        return value
    if value not in (None, whole_number(alias, aliased)):
        raise ArgumentError(f"{alias} is another name for {name}, but got {aliased} and {value}.")
    return aliased
