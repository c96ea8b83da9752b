"""Counting a sampler's steps in batches, where each of its steps is one position."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from mlindex.errors import ArgumentError
from mlindex.samplers.steps import Steps


@dataclass
class Grouping:
    """Makes batches of `size` steps. If that is None, a step is a batch already.

    Batches are numbered as if they always had this size, plus `shift`, which keeps the numbers
    counting on after a resume with another size or on other ranks.
    """

    steps: Steps[Any]
    size: int | None = None
    drop_last: bool = False
    shift: int = 0
    resumed: tuple[int, int] | None = None  # The epoch of a resume, and its batches in all.

    def grouped(self, items: Iterator[Any]) -> Iterator[Any]:
        if self.size is None:
            return items
        batches = iter(lambda: list(itertools.islice(items, self.size)), [])
        return (batch for batch in batches if len(batch) == self.size or not self.drop_last)

    def count(self, steps: int) -> int:
        """The batches that `steps` steps make."""
        size = self.size or 1
        return steps // size if self.drop_last else -(-steps // size)

    def in_epoch(self, number: int) -> int:
        """The batches of an epoch, on a rank with the longest share."""
        return self.count(self.steps.epoch_start(number + 1) - self.steps.epoch_start(number))

    def left_at(self, step: int) -> int:
        """The batches from `step` to the end of its epoch."""
        epoch = self.steps.epoch_at(step)
        return 0 if epoch is None else self.count(epoch.stop - step)

    def number_at(self, step: int) -> int:
        """The number of the batch that begins at the sampler's `step`."""
        if self.size is None:
            return step
        epoch = self.steps.epoch_at(step)
        if epoch is None:
            return self.shift + step // self.size
        # From the epoch's end, as a resume may have left `step` anywhere inside a batch.
        through = (epoch.number + 1) * self.in_epoch(epoch.number + 1)
        return self.shift + through - self.left_at(step)

    def step_of(self, number: int, near: int) -> int:
        """The sampler's step at which batch `number` begins, given that one begins at `near`."""
        if self.size is None:
            return number
        step = near + (number - self.number_at(near)) * self.size
        epoch = self.steps.epoch_at(near)
        if epoch is not None and not epoch.start <= step <= epoch.stop - self._least:
            epochs, batches = divmod(number - self.shift, self.in_epoch(epoch.number + 1) or 1)
            step = self.steps.epoch_start(epochs) + batches * self.size if epochs >= 0 else -1
        if step < 0:
            raise ArgumentError(f"Step {number:,} had another batch size. Load its state instead.")
        return step

    def length_at(self, step: int, own_steps: int) -> int:
        """The batches of the epoch that holds `step`. This rank has `own_steps` in a whole one."""
        epoch = self.steps.epoch_at(step)
        if self.resumed and epoch and self.resumed[0] == epoch.number:
            return self.resumed[1]
        return self.count(own_steps)

    def saved(self, step: int) -> dict[str, int]:
        epoch, done = self.steps.epoch_at(step), 0
        if epoch is not None:
            done = self.length_at(step, epoch.stop - epoch.start) - self.left_at(step)
        return {"step": self.number_at(step), "in_epoch": done}

    def restore(self, step: int, counts: Sequence[int] | None) -> None:
        """Count on from the values of `saved`, whatever size the batches had then."""
        self.shift, self.resumed = 0, None
        if counts is None or self.size is None:
            return
        (number, done), epoch = counts, self.steps.epoch_at(step)
        self.shift = number - self.number_at(step)
        if epoch is not None:
            length = done + self.left_at(step)
            if length != self.in_epoch(epoch.number + 1):
                self.resumed = epoch.number, length

    def settled(self, step: int, stop: int | None) -> int:
        """`step`, or the epoch's `stop` if no batch lies between them."""
        return stop if stop is not None and stop - step < self._least else step

    @property
    def _least(self) -> int:
        return self.size if self.size and self.drop_last else 1
