"""What the samplers of positions in a dataset share."""

from typing import Any

from mlindex.errors import whole_number
from mlindex.samplers.positions.steps import PositionSteps
from mlindex.samplers.stepped import NextEpoch, Setting, SteppedSampler


class PositionSampler(SteppedSampler[int]):
    """`step`, `seek` and `state_dict(step)` count the positions of this rank.

    A state counts the steps of the longest share, so that it suits every rank.
    """

    _steps: PositionSteps

    dataset = Setting()
    epoch = NextEpoch()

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
