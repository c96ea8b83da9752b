"""Poisson batch samplers for differentially private training, with Opacus's arguments."""

import math
import sys
from collections.abc import Generator, Mapping
from numbers import Real
from typing import Any

import numpy as np

from mlindex.errors import ArgumentError, StateError, warn, whole_number
from mlindex.order.hashing import Ints, derive_key
from mlindex.order.permutation import permute
from mlindex.order.phase import Epoch
from mlindex.samplers.base import BaseSampler
from mlindex.samplers.epochs import EpochSampler
from mlindex.samplers.poisson.bernoulli import keyed_words, secret_words, subset
from mlindex.samplers.ranks import Ranks, find_ranks
from mlindex.samplers.stepped import require_same

_ITEMS_TOGETHER = 16384


class _PoissonSampler(EpochSampler[list[int]], BaseSampler[list[int]]):
    """Draws from `num_samples` items. `seed` is None where the draws are secret."""

    num_samples: int

    def __init__(self, ranks: Ranks, sample_rate: float, steps: int | None, generator: Any) -> None:
        super().__init__(ranks)
        self.sample_rate = _checked_rate(sample_rate)
        self.steps = _steps(self.sample_rate) if steps is None else whole_number("steps", steps, 1)
        self.generator = generator
        self.seed = None if generator is None else _seed_from(generator)

    def __len__(self) -> int:
        return self.steps

    def _items_from(self, step: int, stop: int | None) -> Generator[list[int], None, None]:
        # Shuffling costs far less for each item when it takes many batches at once.
        together = max(1, int(_ITEMS_TOGETHER / (self.num_samples * self.sample_rate + 256)))
        steps = range(step, stop or step)
        for first in range(0, len(steps), together):
            batches = [self._chosen(at) for at in steps[first : first + together]]
            positions = self._positions(np.concatenate(batches), step // self.steps)
            for batch in np.split(positions, np.cumsum([len(batch) for batch in batches[:-1]])):
                yield batch.tolist()

    def _chosen(self, step: int) -> Ints:
        if self.seed is None:
            return subset(self.num_samples, self.sample_rate, secret_words)
        words = keyed_words(derive_key(self.seed, "poisson", self.rank, step))
        return subset(self.num_samples, self.sample_rate, words)

    def _positions(self, chosen: Ints, epoch: int) -> Ints:
        return chosen

    def _settings(self) -> dict[str, Any]:
        """What decides the batches besides the seed."""
        return {"sample_rate": self.sample_rate, "steps": self.steps}

    def _state(self, step: int) -> dict[str, Any]:
        state = {"epoch": step // self.steps}
        return state if self.seed is None else state | self._settings() | {"seed": self.seed}

    def _restore(self, state: Mapping[str, Any], step: int) -> None:
        if ("seed" in state) != (self.seed is not None):
            saved, ours = ("with", "none") if self.seed is None else ("without", "one")
            raise StateError(
                f"The state was saved {saved} a generator, and this sampler has {ours}."
            )
        if self.seed is not None:
            require_same(state, **self._settings())
            if state["seed"] != self.seed:
                raise StateError(
                    "The state was saved with another generator. Give every rank a generator "
                    "with the seed of the first run, which nothing else has drawn from since."
                )
        if state["epoch"] != step // self.steps:
            raise StateError(
                f"The state has step {step:,} in epoch {state['epoch']}, which does not fit this "
                f"sampler's steps={self.steps}."
            )

    def _epoch_at(self, step: int) -> Epoch:
        number = step // self.steps
        return Epoch(number, number * self.steps, (number + 1) * self.steps)


class UniformWithReplacementSampler(_PoissonSampler):
    """Each item is in each batch independently. A batch may be empty, and never holds one twice.

    Args:
        num_samples: The dataset's length.
        sample_rate: The probability that an item is in a batch.
        generator: A torch or NumPy generator that makes the run repeatable, and so not private.
            By default every draw comes from the operating system's secure source.
        steps: The batches in an epoch. By default it is 1 / sample_rate, rounded down.
    """

    _state_kind = "poisson"

    def __init__(
        self,
        *,
        num_samples: int,
        sample_rate: float,
        generator: Any = None,
        steps: int | None = None,
    ) -> None:
        self.num_samples = _checked_size("num_samples", num_samples)
        found = find_ranks()
        super().__init__(Ranks(found.rank, found.num_replicas), sample_rate, steps, generator)
        if self.num_replicas > 1:
            warn(
                f"Each of the {self.num_replicas} ranks draws from all {self.num_samples:,} items. "
                "If they hold the same dataset, the true rate is above sample_rate: use "
                "DistributedUniformWithReplacementSampler."
            )

    def _settings(self) -> dict[str, Any]:
        return {"num_samples": self.num_samples} | super()._settings()


class DistributedUniformWithReplacementSampler(_PoissonSampler):
    """Each rank draws from its own share, so that together they draw one Poisson batch a step.

    Args:
        total_size: The dataset's length.
        sample_rate: The probability that an item is in a step's batch, on any rank.
        shuffle: Whether the shares are dealt anew in each epoch.
        shuffle_seed: Decides the shares. It is no secret, and must be the same on every rank.
        steps: The batches in an epoch. By default it is 1 / sample_rate, rounded down.
        generator: A torch or NumPy generator that makes the run repeatable, and so not private.
            By default every draw comes from the operating system's secure source.
        num_replicas: The size of the data-parallel group. By default it is detected.
        rank: This process in that group. By default it is detected.
    """

    _state_kind = "distributed_poisson"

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
    ) -> None:
        self.total_size = _checked_size("total_size", total_size)
        self.shuffle = bool(shuffle)
        self.shuffle_seed = whole_number("shuffle_seed", shuffle_seed, None)
        ranks = find_ranks(rank, num_replicas)
        if ranks.alone:
            raise ArgumentError(
                f"Rank {ranks.rank} has no world size, and overlapping ranks would raise the true "
                "rate above sample_rate. Pass num_replicas."
            )
        super().__init__(ranks, sample_rate, steps, generator)
        self.num_samples = len(range(self.rank, self.total_size, self.num_replicas))

    @property
    def num_batches(self) -> int:
        """Opacus's name for `steps`."""
        return self.steps

    def _positions(self, chosen: Ints, epoch: int) -> Ints:
        places = chosen * self.num_replicas + self.rank
        if not self.shuffle or not len(places):
            return places
        return permute(places, self.total_size, derive_key(self.shuffle_seed, "shares", epoch))

    def _settings(self) -> dict[str, Any]:
        names = ("total_size", "num_replicas", "shuffle", "shuffle_seed")
        return {name: getattr(self, name) for name in names} | super()._settings()


def _checked_size(name: str, value: int) -> int:
    size = whole_number(name, value, 1)
    if size > sys.maxsize:
        raise ArgumentError(f"{name} must be below 2^63, not {size:,}.")
    return size


def _checked_rate(rate: Any) -> float:
    if isinstance(rate, bool) or not isinstance(rate, Real) or not 0 < float(rate) <= 1:
        raise ArgumentError(f"sample_rate must be a number above 0 and at most 1, not {rate!r}.")
    return float(rate)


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
