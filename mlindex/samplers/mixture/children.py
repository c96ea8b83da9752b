"""The samplers of a mixture: drawing their items, and saving and restoring them together."""

import copy
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from mlindex.errors import ArgumentError, StateError
from mlindex.samplers.records.state import saved_tracks
from mlindex.samplers.stepped import SteppedSampler
from mlindex.samplers.steps import Steps, Yields

_END = object()


class Children:
    def __init__(self, samplers: list[Any]) -> None:
        self.samplers = samplers
        for number, child in enumerate(samplers):
            if not isinstance(child, Iterable):
                raise ArgumentError(f"{self._named(number)} cannot be iterated.")
            if any(child is other for other in samplers[:number]):
                raise ArgumentError(f"{self._named(number)} is in the mixture twice.")
        for number, steps in self.own_steps().items():
            if steps.padding is False and steps.yields != "positions":
                raise ArgumentError(
                    f"{self._named(number)} has padding=False, so the ranks would fall out of step."
                )
            if steps.padding is None and not steps.shuffle and not steps.held_out:
                steps.padding = True  # In an endless mixture, reading in order is no evaluation.
            machine = samplers[number].machine
            machine.is_child, machine.agreement = True, None
        # Each child's iterator, with the count of its items and the child's step after the last.
        self._running: dict[int, tuple[Iterator[Any], tuple[int, Any]]] = {}
        self._epochs = [0] * len(samplers)

    def __len__(self) -> int:
        return len(self.samplers)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_running": {}}

    def __copy__(self) -> "Children":
        """Children with places of their own."""
        twin = Children([c if isinstance(c, Iterator) else copy.copy(c) for c in self.samplers])
        twin._epochs = self._epochs.copy()
        return twin

    @property
    def yields(self) -> Yields:
        kinds: set[Yields] = {steps.yields for steps in self.own_steps().values()}
        return kinds.pop() if len(kinds) == 1 else "anything"

    def own_steps(self) -> dict[int, Steps[Any]]:
        """The steps of each child that is one of our samplers."""
        return {
            number: child.machine.steps
            for number, child in enumerate(self.samplers)
            if isinstance(child, SteppedSampler)
        }

    def next_of(self, number: int, count: int) -> Any:
        """The item that follows the first `count` of a child, whoever has drawn from it since."""
        child = self.samplers[number]
        # Taken out while it runs, so that an iterator that has raised is not asked again.
        iterator, place = self._running.pop(number, (None, None))
        if place != (count, getattr(child, "step", None)) and _can_seek(child):
            iterator = None
        item = _END if iterator is None else next(iterator, _END)
        if iterator is None or item is _END:
            if _can_seek(child):
                child.seek(count)
            elif iterator is not None:
                self._epochs[number] += 1
                _set_epoch(child, self._epochs[number])
            iterator = iter(child)
            item = next(iterator, _END)
        if item is _END:
            raise ArgumentError(f"{self._named(number)} yields nothing when it is iterated.")
        self._running[number] = iterator, (count + 1, getattr(child, "step", None))
        return item

    def states(self, counts: Sequence[int]) -> list[Any]:
        return [c.state_dict(step=n) for c, n in zip(self.samplers, counts, strict=True)]

    def restore(self, states: Sequence[Mapping[str, Any]]) -> None:
        before = [child.state_dict() for child in self.samplers]
        saved = list(map(_sources_in, states))
        for number, own in enumerate(map(_sources_in, before[: len(states)])):
            # It would take another child's state for a change of sources, and start its own again.
            if not own & saved[number] and any(own & other for other in saved):
                raise StateError(
                    f"{self._named(number)} draws {sorted(own)}, which another child drew when the "
                    "state was saved. Keep the samplers in their order, and add new ones last."
                )
        for number, child in enumerate(self.samplers[: len(states)]):
            try:
                child.load_state_dict(states[number])
            except StateError as error:
                for earlier, state in zip(self.samplers[:number], before, strict=False):
                    earlier.load_state_dict(state)
                raise StateError(f"{self._named(number)}: {error}") from error
        self._running = {}

    def require_seekable(self) -> None:
        for number, child in enumerate(self.samplers):
            if (inner := _children_of(child)) is not None:
                inner.require_seekable()
            elif not _can_seek(child):
                raise StateError(
                    f"{self._named(number)} cannot seek, so the mixture cannot save, restore or "
                    "seek. A child needs seek(step), state_dict(step) and load_state_dict(state)."
                )

    def _named(self, number: int) -> str:
        return f"samplers[{number}] ({type(self.samplers[number]).__name__})"


def _children_of(sampler: Any) -> Children | None:
    steps = sampler.machine.steps if isinstance(sampler, SteppedSampler) else None
    return getattr(steps, "children", None)


def _can_seek(sampler: Any) -> bool:
    if (inner := _children_of(sampler)) is not None:
        return all(map(_can_seek, inner.samplers))
    return all(hasattr(sampler, name) for name in ("seek", "state_dict", "load_state_dict"))


def _sources_in(state: Mapping[str, Any]) -> set[str]:
    """The sources of indexes that a child's state was drawing."""
    if state.get("kind") == "mixture":
        return set[str]().union(*map(_sources_in, state["samplers"]))
    return {track.source for track in saved_tracks(state)} if "phase" in state else set()


def _set_epoch(sampler: Any, epoch: int) -> None:
    # torch's BatchSampler has no epoch of its own, but the sampler inside it may.
    for target in (sampler, getattr(sampler, "sampler", None)):
        if target is not None and hasattr(target, "set_epoch"):
            target.set_epoch(epoch)
            return


def listed(name: str, values: Any) -> list[Any]:
    if isinstance(values, Mapping | str) or not isinstance(values, Iterable):
        raise ArgumentError(f"{name} must be a list, not {values!r}.")
    return list(values)
