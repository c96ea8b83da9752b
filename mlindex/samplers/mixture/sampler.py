"""`MixtureOfSamplers`."""

from collections.abc import Iterable
from typing import Any

from mlindex.errors import whole_number
from mlindex.samplers.mistakes import explains_unknown_arguments
from mlindex.samplers.mixture.children import Children, listed
from mlindex.samplers.mixture.steps import MixtureSteps
from mlindex.samplers.ranks import find_ranks
from mlindex.samplers.stepped import SteppedSampler, described_shares


class MixtureOfSamplers(SteppedSampler[Any]):
    """Each step is the next item of one of `samplers`, ours or not, in exact shares.

    It is endless: a finite child starts its next epoch when it ends. The mixture owns its
    children's positions, and can seek and save only if they all can.

    Args:
        samplers: Anything that can be iterated again and again. Each shards itself.
        probabilities: Each child's share of the steps, in any scale.
        rank: This process in the data-parallel group. By default it is detected.
        seed: Decides which child each step takes.
        keep_order: Whether all ranks take the same child at each step.
        window: The steps over which shares are exact, from 16 to 1,024. By default it is 16, or
            that of a loaded state.
        num_replicas: The size of the data-parallel group. By default it is detected.
        check_ranks: Whether to check at the first batch that all ranks have the same settings.
    """

    _steps: MixtureSteps
    _read_once = ("batch_size", "seed", "probabilities", "keep_order", "window")

    @explains_unknown_arguments
    def __init__(
        self,
        samplers: Iterable[Iterable[Any]],
        probabilities: Iterable[float],
        rank: int | None = None,
        seed: int = 8888,
        *,
        keep_order: bool = False,
        window: int | None = None,
        num_replicas: int | None = None,
        check_ranks: bool = True,
    ) -> None:
        ranks = find_ranks(rank, num_replicas, check_ranks=check_ranks)
        seed, keep_order = whole_number("seed", seed, None), bool(keep_order)
        children = Children(listed("samplers", samplers))
        probabilities = listed("probabilities", probabilities)
        steps = MixtureSteps(ranks, children, probabilities, seed, keep_order, window)
        super().__init__(steps, seed=seed, keep_order=keep_order, probabilities=probabilities)

    @property
    def samplers(self) -> list[Any]:
        return self._steps.children.samplers

    @samplers.setter
    def samplers(self, samplers: list[Any]) -> None:
        if "_steps" in vars(self):  # A subclass may assign before it calls our constructor.
            self._steps.children = Children(samplers)

    def seek(self, step: int) -> None:
        if step != self.step:
            self._steps.children.require_seekable()
        super().seek(step)

    def set_probabilities(self, probabilities: Iterable[float]) -> None:
        """Mix by these shares from `step` on. Call it at the same step on every rank.

        Workers keep `step` ahead of the training loop, so call `Loader.set_probabilities` there.
        """
        self._steps.set_probabilities(probabilities, self.step)
        self.machine.refresh()

    def _described(self) -> list[str]:
        return [described_shares(dict(enumerate(self._steps.weights_at(self.step))))]
