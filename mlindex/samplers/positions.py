"""The samplers of positions in a dataset: torch's, with MindSpore's options, and SCEPTER's."""

import os
import random
import sys
from collections.abc import Generator, Mapping, Sized
from numbers import Integral
from typing import Any, Self

from mlindex.errors import ArgumentError, whole_number
from mlindex.order.hashing import derive_key
from mlindex.samplers.arguments import dataset_size, explains_unknown_arguments
from mlindex.samplers.base import NEXT_EPOCH, Setting, SteppedSampler
from mlindex.samplers.optional_torch import AlreadySharded, require_torch
from mlindex.samplers.position_steps import EpochProgress, Order, PositionSteps, passes, read_order
from mlindex.samplers.ranks import Ranks, find_ranks
from mlindex.samplers.steps import Steps, require_same
from mlindex.wording import in_bytes


class PositionSampler(SteppedSampler[int]):
    """`step`, `seek` and `state_dict(step)` count the positions of this rank.

    A state counts the steps of the longest share, so that it suits every rank.
    """

    _steps: PositionSteps

    dataset, padding = Setting(), Setting()
    epoch = NEXT_EPOCH

    @property
    def num_samples(self) -> int:
        """The positions that this rank yields in an epoch."""
        return len(self)

    @property
    def total_size(self) -> int:
        """The positions that all ranks yield in an epoch, padding included."""
        return sum(map(self._steps.share, range(self.num_replicas)))

    @property
    def step(self) -> int:
        """How many positions this rank has handed out, in all epochs. It does not count batches."""
        return 0 if self.dataset is None else self._steps.to_own(self.machine.step)

    def __len__(self) -> int:
        return self._steps.share(self._steps.shard)

    def seek(self, step: int) -> None:
        super().seek(self._common(step))

    def state_dict(self, step: int | None = None) -> dict[str, Any]:
        return super().state_dict(None if step is None else self._common(step))

    def _common(self, step: int) -> int:
        return self._steps.from_own(whole_number("step", step))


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

    def _places(self, shard: int, taken: int) -> range:
        if self.offset < 0:
            return super()._places(shard, taken)
        ranks = self.ranks.num_replicas
        first = (shard - self.offset) % ranks
        stop = max(self.size, first + 1)  # A rank with no item gets one.
        return range(taken + first, min(stop, self.longest * ranks), ranks)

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


class MultiFoldDistributedSampler(PositionSampler, AlreadySharded):
    """An epoch is several trips through the dataset, each in a new order, in constant memory.

    Args:
        dataset: Anything with a length.
        num_folds: The trips in an epoch. The epoch's first items pad the last to equal shares.
        num_replicas: The size of the data-parallel group. By default it is detected.
        rank: This process in that group. By default it is detected.
        shuffle: Whether each trip has a random order.
        seed: Decides the orders. It must be the same on every rank.
        padding: Whether a short share ends with a repeat, so that all have the same length. By
            default it does in training. An evaluation that would need it raises until you choose.
        check_ranks: Whether to check at the first batch that all ranks have the same settings.
    """

    num_folds, shuffle, seed = Setting(), Setting(), Setting()

    @explains_unknown_arguments
    def __init__(
        self,
        dataset: Sized,
        num_folds: int = 1,
        num_replicas: int | None = None,
        rank: int | None = None,
        shuffle: bool = True,
        *,
        seed: int = 0,
        padding: bool | None = None,
        check_ranks: bool = True,
    ) -> None:
        steps = _FoldSteps(
            find_ranks(rank, num_replicas, check_ranks=check_ranks),
            padding,
            num_folds=whole_number("num_folds", num_folds, 1),
            seed=whole_number("seed", seed, None),
            shuffle=bool(shuffle),
        )
        super().__init__(steps.bind(dataset))


class _FoldSteps(PositionSteps):
    kind = "multi_fold"
    num_folds: int
    seed: int

    def _order(self, epoch: int) -> Order:
        key = derive_key(self.ranks.stream_seed(self.seed), "folds", epoch)
        folds = passes(self.size, key if self.shuffle else None)
        return lambda places: folds(places % self._real_places)

    @property
    def _real_places(self) -> int:
        return self.size * self.num_folds


class EvalDistributedSampler(PositionSampler, AlreadySharded):
    """Contiguous shares that cover each item once. The last ranks' are shorter by at most one.

    Args:
        dataset: Anything with a length.
        num_replicas: The size of the data-parallel group. By default it is detected.
        rank: This process in that group. By default it is detected.
        padding: Whether a short share ends with one repeat, so that all have the same length.
        check_ranks: Whether to check at the first batch that all ranks have the same settings.
    """

    @explains_unknown_arguments
    def __init__(
        self,
        dataset: Sized,
        num_replicas: int | None = None,
        rank: int | None = None,
        padding: bool = False,
        *,
        check_ranks: bool = True,
    ) -> None:
        ranks = find_ranks(rank, num_replicas, check_ranks=check_ranks)
        super().__init__(_EvalSteps(ranks, bool(padding), padding=bool(padding)).bind(dataset))

    @property
    def num_valid(self) -> int:
        """How many of this rank's indices are real. Padding comes after them."""
        return len(range(self._steps.shard, self._steps.size, self.num_replicas))


class _EvalSteps(PositionSteps):
    kind = "eval"
    held_out, shuffle = True, False
    _for_any_order = "use DistributedSampler with shuffle=True and padding=False"

    def _order(self, epoch: int) -> Order:
        """This rank's places, which take turns with the others', hold one stretch of positions."""
        size, ranks = self.size, self.ranks.num_replicas
        start = self.shard * (size // ranks) + min(self.shard, size % ranks)
        return lambda places: (start + places // ranks) % size

    def _can_reshare(self) -> bool:
        return False


class TorchDefault(PositionSampler):
    """What a DataLoader does without a sampler: every rank gets the whole dataset.

    Args:
        dataset: Anything with a length.
        shuffle: Whether each epoch has a new random order.
        seed: Decides the orders. By default it is drawn from torch's global generator, and a
            restored state replaces it.
    """

    shuffle, seed = Setting(), Setting()

    @explains_unknown_arguments
    def __init__(self, dataset: Sized, shuffle: bool = False, *, seed: int | None = None) -> None:
        is_given = seed is not None
        if not is_given:
            seed = _global_draw() if shuffle else 0
        seed = whole_number("seed", seed, None)
        steps = _WholeSteps(Ranks(0, 1), None, shuffle=bool(shuffle), seed=seed)
        steps.is_seed_given = is_given
        super().__init__(steps.bind(dataset))


class _WholeSteps(PositionSteps):
    kind = "torch_default"
    seed: int
    is_seed_given: bool

    def restore(self, state: Mapping[str, Any], step: int) -> None:
        seed = whole_number("seed", state["seed"], None)
        super().restore(state if self.is_seed_given else {**state, "seed": self.seed}, step)
        self.seed = seed

    def _order(self, epoch: int) -> Order:
        return passes(self.size, derive_key(self.seed, "default", epoch) if self.shuffle else None)


class LoopSampler(SteppedSampler[int], AlreadySharded):
    """Endless random indices. The ranks share out one shuffled trip through them after another.

    Args:
        cfg: A mapping, or anything with `get`, that may hold SEED and BATCH_SIZE.
        logger: Kept as the attribute `logger`.
        size: Indices are below this. The default, `sys.maxsize`, suits a dataset that wraps them.
        num_replicas: The size of the data-parallel group. By default it is detected.
        rank: This process in that group. By default it is detected.
        check_ranks: Whether to check at the first batch that all ranks have the same settings.
    """

    seed, size = Setting(), Setting()

    @explains_unknown_arguments
    def __init__(
        self,
        cfg: Any = None,
        logger: Any = None,
        *,
        size: int | None = None,
        num_replicas: int | None = None,
        rank: int | None = None,
        check_ranks: bool = True,
    ) -> None:
        ranks = find_ranks(rank, num_replicas, check_ranks=check_ranks)
        cfg = {} if cfg is None else cfg
        if not hasattr(cfg, "get"):
            raise ArgumentError(
                f"cfg must be a mapping such as {{'SEED': 1}}, not {type(cfg).__name__}. "
                "For a dataset, pass size=len(dataset)."
            )
        seed = whole_number("SEED", cfg.get("SEED", 8888), None)
        batch_size = whole_number("BATCH_SIZE", cfg.get("BATCH_SIZE", 1), 1)
        steps = _LoopSteps(
            ranks, seed=seed, size=None if size is None else dataset_size("size", size)
        )
        super().__init__(steps, cfg=cfg, logger=logger, batch_size=batch_size)


class _LoopSteps(Steps[int]):
    kind = "loop"
    yields = "positions"
    seed: int
    size: int | None

    def __init__(self, ranks: Ranks, **settings: Any) -> None:
        super().__init__(ranks, **settings)
        self._progress = EpochProgress.of(ranks.num_replicas, _endless)

    def items(self, step: int, stop: int | None) -> Generator[int, None, None]:
        key = derive_key(self.ranks.stream_seed(self.seed), "loop")
        first = self._progress.place(step).taken + self.ranks.share.rank
        places = range(first, sys.maxsize, self.ranks.num_replicas)
        return read_order(passes(self.size or sys.maxsize, key), places)

    def state(self, step: int) -> dict[str, Any]:
        return self.settings | {"starts": self._progress.saved(step)}

    def restore(self, state: Mapping[str, Any], step: int) -> None:
        require_same(state, **self.settings)
        self._progress = self._progress.loaded(state["starts"])

    def stand_at(self, step: int) -> None:
        self._progress = self._progress.going_on(step, self.ranks.num_replicas)


def _endless(taken: int, ranks: int) -> int:
    return sys.maxsize


def _global_draw() -> int:
    """A seed that `torch.manual_seed` decides, or `random.seed` where torch is not installed."""
    torch = sys.modules.get("torch")
    return random.getrandbits(53) if torch is None else int(torch.randint(2**53, (), device="cpu"))
