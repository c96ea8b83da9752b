"""Poisson batch samplers for differentially private training, with Opacus's arguments."""

import math
import sys
from numbers import Real
from typing import Any

import numpy as np

from mlindex.errors import ArgumentError, warn, whole_number
from mlindex.samplers.mistakes import explains_unknown_arguments
from mlindex.samplers.poisson.steps import PoissonSteps, SharedPoissonSteps
from mlindex.samplers.ranks import Ranks, find_ranks
from mlindex.samplers.stepped import NextEpoch, Setting, SteppedSampler


class _PoissonSampler(SteppedSampler[list[int]]):
    _read_once = ("batch_size",)

    num_samples, sample_rate, steps, seed = (Setting() for _ in range(4))
    epoch = NextEpoch()


class UniformWithReplacementSampler(_PoissonSampler):
    """Each item is in each batch independently. A batch may be empty, and never holds one twice.

    Args:
        num_samples: The dataset's length.
        sample_rate: The probability that an item is in a batch.
        generator: A torch or NumPy generator that makes the draws repeatable, and so not private.
            By default every draw comes from the operating system's secure source.
        steps: The batches in an epoch. By default it is 1 / sample_rate, rounded down.
    """

    @explains_unknown_arguments
    def __init__(
        self,
        *,
        num_samples: int,
        sample_rate: float,
        generator: Any = None,
        steps: int | None = None,
    ) -> None:
        size, found = _checked_size("num_samples", num_samples), find_ranks()
        drawing = _drawing(sample_rate, steps, generator)
        ranks = Ranks(found.rank, found.num_replicas)
        super().__init__(PoissonSteps(ranks, size, *drawing), generator=generator)
        if self.num_replicas > 1:
            warn(
                f"Each of the {self.num_replicas} ranks draws from all {self.num_samples:,} items. "
                "If they hold the same dataset, the true rate is above sample_rate: use "
                "DistributedUniformWithReplacementSampler."
            )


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
    ) -> None:
        size = _checked_size("total_size", total_size)
        shuffle_seed = whole_number("shuffle_seed", shuffle_seed, None)
        ranks = find_ranks(rank, num_replicas)
        if ranks.alone:
            raise ArgumentError(
                f"Rank {ranks.rank} has no world size, and overlapping ranks would raise the true "
                "rate above sample_rate. Pass num_replicas."
            )
        drawing = _drawing(sample_rate, steps, generator)
        super().__init__(
            SharedPoissonSteps(
                ranks, size, *drawing, shuffle=bool(shuffle), shuffle_seed=shuffle_seed
            ),
            generator=generator,
        )

    @property
    def num_batches(self) -> int:
        """Opacus's name for `steps`."""
        return len(self)


def _drawing(rate: Any, steps: int | None, generator: Any) -> tuple[float, int, int | None]:
    """The checked rate, the steps of an epoch, and the seed."""
    rate = _checked_rate(rate)
    steps = _steps(rate) if steps is None else whole_number("steps", steps, 1)
    return rate, steps, None if generator is None else _seed_from(generator)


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
