"""Poisson batches, step by step."""

from collections.abc import Generator, Mapping
from typing import Any

import numpy as np

from mlindex.errors import StateError
from mlindex.order.hashing import Ints, derive_key
from mlindex.order.permutation import permute
from mlindex.order.phase import Epoch
from mlindex.samplers.poisson.bernoulli import keyed_words, secret_words, subset
from mlindex.samplers.ranks import Ranks
from mlindex.samplers.steps import Steps, require_same

_ITEMS_TOGETHER = 16384


class PoissonSteps(Steps[list[int]]):
    """Epochs of `steps` batches from `num_samples` items. `seed` is None if draws are secret."""

    kind = "poisson"
    yields = "position lists"
    follows_seek = False
    resumes_by_epoch = True

    def __init__(
        self, ranks: Ranks, num_samples: int, sample_rate: float, steps: int, seed: int | None
    ) -> None:
        super().__init__(ranks)
        self.num_samples, self.sample_rate = num_samples, sample_rate
        self.steps, self.seed, self.may_replay = steps, seed, seed is None

    def items(self, step: int, stop: int | None) -> Generator[list[int], None, None]:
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
        words = keyed_words(derive_key(self.seed, "poisson", self.ranks.rank, step))
        return subset(self.num_samples, self.sample_rate, words)

    def _positions(self, chosen: Ints, epoch: int) -> Ints:
        return chosen

    def _settings(self) -> dict[str, Any]:
        """What decides the batches besides the seed."""
        return {name: getattr(self, name) for name in ("num_samples", "sample_rate", "steps")}

    def state(self, step: int) -> dict[str, Any]:
        state = {"epoch": step // self.steps}
        return state if self.seed is None else state | self._settings() | {"seed": self.seed}

    def restore(self, state: Mapping[str, Any], step: int) -> None:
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
                    "with the seed of the first start, which nothing else has drawn from since."
                )
        if state["epoch"] != step // self.steps:
            raise StateError(
                f"The state has step {step:,} in epoch {state['epoch']}, which does not fit this "
                f"sampler's steps={self.steps}."
            )

    def epoch_at(self, step: int) -> Epoch:
        number = step // self.steps
        return Epoch(number, number * self.steps, (number + 1) * self.steps)

    def epoch_start(self, number: int) -> int:
        return number * self.steps


class SharedPoissonSteps(PoissonSteps):
    """Draws from this rank's share of `total_size` items. `shuffle` deals them anew each epoch."""

    kind = "distributed_poisson"

    def __init__(
        self,
        ranks: Ranks,
        total_size: int,
        sample_rate: float,
        steps: int,
        seed: int | None,
        *,
        shuffle: bool,
        shuffle_seed: int,
    ) -> None:
        share = len(range(ranks.rank, total_size, ranks.num_replicas))
        super().__init__(ranks, share, sample_rate, steps, seed)
        self.total_size, self.shuffle, self.shuffle_seed = total_size, shuffle, shuffle_seed

    def _positions(self, chosen: Ints, epoch: int) -> Ints:
        places = chosen * self.ranks.num_replicas + self.ranks.rank
        if not self.shuffle or not len(places):
            return places
        return permute(places, self.total_size, derive_key(self.shuffle_seed, "shares", epoch))

    def _settings(self) -> dict[str, Any]:
        names = ("total_size", "shuffle", "shuffle_seed", "sample_rate", "steps")
        ranks = {"num_replicas": self.ranks.num_replicas}
        return ranks | {name: getattr(self, name) for name in names}
