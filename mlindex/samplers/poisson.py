"""Poisson batch samplers for differentially private training, with Opacus's arguments."""

import math
import os
import sys
from collections.abc import Callable, Generator, Mapping
from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np

from mlindex.errors import ArgumentError, StateError, whole_number
from mlindex.order.hashing import Ints, Keys, derive_key, hashed
from mlindex.order.permutation import permute
from mlindex.order.phase import Epoch
from mlindex.samplers.arguments import dataset_size, explains_unknown_arguments
from mlindex.samplers.base import NEXT_EPOCH, Setting, SteppedSampler
from mlindex.samplers.ranks import Ranks, find_ranks
from mlindex.samplers.steps import Steps, require_same

_ITEMS_TOGETHER = 16384

_Words = Callable[[int], Keys]  # Gives that many new uniform 64-bit words.

# From here on a coin for every item is as quick, and such a rate is a whole multiple of 2^-64.
_DENSE_RATE = 1 / 8
_BELOW_ONE = 1 - 2.0**-53


class _PoissonSampler(SteppedSampler[list[int]]):
    _read_once = ("batch_size",)

    num_samples, sample_rate, steps, seed = (Setting() for _ in range(4))
    epoch = NEXT_EPOCH


class UniformWithReplacementSampler(_PoissonSampler):
    """Each item is in each batch independently. A batch may be empty, and never holds one twice.

    Args:
        num_samples: The dataset's length.
        sample_rate: The probability that an item is in a batch.
        generator: A torch or NumPy generator that makes the draws repeatable, and so not private.
            By default every draw comes from the operating system's secure source.
        steps: The batches in an epoch. By default it is 1 / sample_rate, rounded down.
        num_replicas, rank: On several ranks, pass both to say that each has a dataset of its own.
    """

    @explains_unknown_arguments
    def __init__(
        self,
        *,
        num_samples: int,
        sample_rate: float,
        generator: Any = None,
        steps: int | None = None,
        num_replicas: int | None = None,
        rank: int | None = None,
    ) -> None:
        size = dataset_size("num_samples", num_samples)
        ranks = find_ranks(rank, num_replicas, check_ranks=False)
        if ranks.num_replicas > 1 and not ranks.given:
            overlap = (
                f"Each of the {ranks.num_replicas} ranks would draw from all {size:,} items, so "
                "the true rate would be above sample_rate. Use "
                "DistributedUniformWithReplacementSampler. If each rank has a dataset of its own, "
                "pass rank and num_replicas."
            )
            ranks = replace(ranks, overlap=overlap)
        drawn = _PoissonSteps(ranks, sample_rate, steps, generator, num_samples=size)
        super().__init__(drawn, generator=generator)


class DistributedUniformWithReplacementSampler(_PoissonSampler):
    """Each rank draws from its own share, so that together they draw one Poisson batch a step.

    Args:
        total_size: The dataset's length.
        sample_rate: The probability that an item is in a step's batch, on any rank.
        shuffle: Whether the shares are dealt anew in each epoch.
        shuffle_seed: Decides the shares. It is no secret, and must be the same on every rank.
        steps: The batches in an epoch. By default it is 1 / sample_rate, rounded down.
        generator: A torch or NumPy generator that makes the draws repeatable, and so not private.
            By default every draw comes from the operating system's secure source.
        num_replicas: The size of the data-parallel group. By default it is detected.
        rank: This process in that group. By default it is detected.
        check_ranks: Whether to check at the first batch that all ranks have the same settings.
    """

    total_size, shuffle, shuffle_seed = Setting(), Setting(), Setting()

    @explains_unknown_arguments
    def __init__(
        self,
        *,
        total_size: int,
        sample_rate: float,
        shuffle: bool = True,
        shuffle_seed: int = 0,
        steps: int | None = None,
        generator: Any = None,
        num_replicas: int | None = None,
        rank: int | None = None,
        check_ranks: bool = True,
    ) -> None:
        ranks = find_ranks(rank, num_replicas, check_ranks=check_ranks)
        if ranks.alone:
            raise ArgumentError(
                f"Rank {ranks.rank} has no world size, and overlapping ranks would raise the true "
                "rate above sample_rate. Pass num_replicas."
            )
        sharing = {
            "num_replicas": ranks.num_replicas,
            "total_size": dataset_size("total_size", total_size),
            "shuffle": bool(shuffle),
            "shuffle_seed": whole_number("shuffle_seed", shuffle_seed, None),
        }
        drawn = _SharedPoissonSteps(ranks, sample_rate, steps, generator, **sharing)
        drawn.num_samples = len(range(ranks.rank, drawn.total_size, ranks.num_replicas))
        super().__init__(drawn, generator=generator)

    @property
    def num_batches(self) -> int:
        """Opacus's name for `steps`."""
        return len(self)


class _PoissonSteps(Steps[list[int]]):
    """Epochs of `steps` batches from `num_samples` items. `seed` is None if draws are secret."""

    kind = "poisson"
    yields = "position lists"
    resumes_by_epoch = True
    num_samples: int
    sample_rate: float
    steps: int

    def __init__(
        self, ranks: Ranks, rate: Any, steps: int | None, generator: Any, **settings: Any
    ) -> None:
        if isinstance(rate, bool) or not isinstance(rate, Real) or not 0 < float(rate) <= 1:
            raise ArgumentError(
                f"sample_rate must be a number above 0 and at most 1, not {rate!r}."
            )
        steps = _steps(float(rate)) if steps is None else whole_number("steps", steps, 1)
        super().__init__(ranks, **settings, sample_rate=float(rate), steps=steps)
        self.seed = None if generator is None else _seed_from(generator)
        self._redraws = 0

    @property
    def evaluates(self) -> bool:
        return False

    @property
    def repeats_when_left(self) -> bool:
        return False

    def draw_anew(self) -> None:
        # Privacy accounting takes every batch for a new draw, also in an epoch that starts again.
        self._redraws += 1

    def items(self, step: int, stop: int | None) -> Generator[list[int], None, None]:
        # Shuffling costs far less for each item when it takes many batches at once.
        together = max(1, int(_ITEMS_TOGETHER / (self.num_samples * self.sample_rate + 256)))
        steps, redraws = range(step, stop or step), self._redraws
        for first in range(0, len(steps), together):
            batches = [self._chosen(at, redraws) for at in steps[first : first + together]]
            positions = self._positions(np.concatenate(batches), step // self.steps)
            for batch in np.split(positions, np.cumsum([len(batch) for batch in batches[:-1]])):
                yield batch.tolist()

    def _chosen(self, step: int, redraws: int) -> Ints:
        if self.seed is None:
            return subset(self.num_samples, self.sample_rate, _secret_words)
        key = derive_key(self.seed, "poisson", self.ranks.rank, step)
        words = _keyed_words(derive_key(key, redraws) if redraws else key)
        return subset(self.num_samples, self.sample_rate, words)

    def _positions(self, chosen: Ints, epoch: int) -> Ints:
        return chosen

    def state(self, step: int) -> dict[str, Any]:
        state = {"epoch": step // self.steps}
        if self.seed is None:
            return state
        return state | self.settings | {"seed": self.seed, "redraws": self._redraws}

    def restore(self, state: Mapping[str, Any], step: int) -> None:
        if ("seed" in state) != (self.seed is not None):
            saved, ours = ("with", "none") if self.seed is None else ("without", "one")
            raise StateError(
                f"The state was saved {saved} a generator, and this sampler has {ours}."
            )
        if self.seed is not None:
            require_same(state, **self.settings)
            if state["seed"] != self.seed:
                raise StateError(
                    "The state was saved with another generator. Give every rank a generator "
                    "with the seed of the first start, which nothing else has drawn from since."
                )
        if state["epoch"] != step // self.steps:
            raise StateError(
                f"The state has step {step:,} in epoch {state['epoch']}, which does not fit this "
                f"sampler's steps={self.steps}."
            )
        self._redraws = whole_number("redraws", state.get("redraws", 0))

    def epoch_at(self, step: int) -> Epoch:
        number = step // self.steps
        return Epoch(number, number * self.steps, (number + 1) * self.steps)

    def epoch_start(self, number: int) -> int:
        return number * self.steps


class _SharedPoissonSteps(_PoissonSteps):
    """Draws from this rank's share of `total_size` items. `shuffle` deals them anew each epoch."""

    kind = "distributed_poisson"
    total_size: int
    shuffle_seed: int

    def shared_settings(self, step: int) -> dict[str, Any]:
        return self.settings  # Each rank may have a generator of its own.

    def _positions(self, chosen: Ints, epoch: int) -> Ints:
        places = chosen * self.ranks.num_replicas + self.ranks.rank
        if not self.shuffle or not len(places):
            return places
        return permute(places, self.total_size, derive_key(self.shuffle_seed, "shares", epoch))


def _steps(rate: float) -> int:
    # In floats, 1 / (1 / 93) is just below 93.
    steps = 1 / rate
    if steps > sys.maxsize:
        raise ArgumentError(f"sample_rate={rate} makes an epoch too long to count. Pass steps.")
    return round(steps) if math.isclose(steps, round(steps), rel_tol=1e-14) else int(steps)


def _seed_from(generator: Any) -> int:
    """One draw, of the 53 bits that any JSON reader keeps."""
    if isinstance(generator, np.random.Generator):
        return int(generator.integers(2**53))
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(generator, torch.Generator):
        raise ArgumentError(
            f"generator must be a torch.Generator or a numpy.random.Generator, not {generator!r}."
        )
    return int(torch.randint(2**53, (), generator=generator, device=generator.device))


def _secret_words(count: int) -> Keys:
    """Every bit is the operating system's. No generator is seeded, so none can be recovered."""
    return np.frombuffer(os.urandom(8 * count), np.uint64)


def _keyed_words(key: int) -> _Words:
    used = 0

    def words(count: int) -> Keys:
        nonlocal used
        used += count
        return hashed(key, np.arange(used - count, used))

    return words


def subset(size: int, rate: float, words: _Words) -> Ints:
    """Each of range(size) independently, in rising order, at a cost that follows the count."""
    if rate >= _DENSE_RATE:
        return np.flatnonzero(words(size) <= np.uint64(int(rate * 2**64) - 1))
    # Throw a Poisson number of darts at the items. Their hits are then independent Poisson counts,
    # and with a mean of -log(1 - rate) each is above 0 with probability `rate`. Floats decide only
    # the number of darts, so their rounding can favour no item, however many there are.
    darts = _poisson(-math.log1p(-rate) * size, words)
    hits = np.sort(_uniform(darts, size, words))
    return hits[np.diff(hits, prepend=-1) > 0]


def _poisson(mean: float, words: _Words) -> int:
    """The number of arrivals before time `mean`, with exponential waits between them."""
    count = 0
    while mean > 0:
        # Short waits decide a small mean, and in this form they keep all 64 bits.
        uniform = np.minimum(words(int(mean + math.sqrt(mean)) + 1) * 2.0**-64, _BELOW_ONE)
        arrivals = np.cumsum(-np.log1p(-uniform))
        count += int(np.searchsorted(arrivals, mean))
        mean -= float(arrivals[-1])
    return count


def _uniform(count: int, size: int, words: _Words) -> Ints:
    """Numbers below `size`. Words past its last whole multiple would favour the small ones."""
    kept = np.empty(0, np.uint64)
    while len(kept) < count:
        drawn = words(count - len(kept))
        kept = np.concatenate([kept, drawn[drawn <= np.uint64(2**64 - 2**64 % size - 1)]])
    return (kept % np.uint64(max(size, 1))).astype(np.int64)
