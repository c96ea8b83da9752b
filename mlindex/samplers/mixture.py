"""A mix of any samplers."""

from bisect import bisect_left, bisect_right
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from mlindex.errors import ArgumentError, StateError, warn, whole_number
from mlindex.order.hashing import derive_key
from mlindex.order.schedule import WINDOW, Schedule, integer_weights, window_end
from mlindex.samplers.mistakes import explains_unknown_arguments
from mlindex.samplers.ranks import Ranks, find_ranks
from mlindex.samplers.records.shares import exact_share
from mlindex.samplers.records.state import json_checksum, saved_tracks
from mlindex.samplers.stepped import Setting, SteppedSampler, counted_by_owner, described_shares
from mlindex.samplers.steps import Steps, Yields, require_same

_END = object()


class _Phase(NamedTuple):
    """`weights` from step `start` on, by when each child had yielded `counts` items."""

    start: int
    weights: list[int]
    counts: list[int]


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
        num_replicas: The size of the data-parallel group. By default it is detected.
    """

    _steps: "_MixtureSteps"
    _read_once = ("batch_size", "probabilities", "keep_order")

    samplers, seed = Setting(), Setting()

    @explains_unknown_arguments
    def __init__(
        self,
        samplers: Iterable[Iterable[Any]],
        probabilities: Iterable[float],
        rank: int | None = None,
        seed: int = 8888,
        *,
        keep_order: bool = False,
        num_replicas: int | None = None,
    ) -> None:
        ranks, seed = find_ranks(rank, num_replicas), whole_number("seed", seed, None)
        children, keep_order = _listed("samplers", samplers), bool(keep_order)
        steps = _MixtureSteps(ranks, children, probabilities, seed, keep_order)
        super().__init__(steps, keep_order=keep_order)

    def seek(self, step: int) -> None:
        if step != self.step:
            self._steps.require_seekable()
        super().seek(step)

    def set_probabilities(self, probabilities: Iterable[float]) -> None:
        """Mix by these shares from `step` on. Call it at the same step on every rank.

        Workers keep `step` ahead of the training loop, so call `Loader.set_probabilities` there.
        """
        self._steps.set_probabilities(probabilities, self.step)
        self.machine.refresh()

    def _described(self) -> list[str]:
        return [described_shares(dict(enumerate(self._steps.weights_at(self.step))))]


class _MixtureSteps(Steps[Any]):
    kind = "mixture"

    def __init__(
        self,
        ranks: Ranks,
        samplers: list[Any],
        probabilities: Iterable[float],
        seed: int,
        keep_order: bool,
    ) -> None:
        super().__init__(ranks)
        self.samplers, self.seed, self.keep_order = samplers, seed, keep_order
        self._weights = self._checked_weights(probabilities)
        for number, child in enumerate(self.samplers):
            if not isinstance(child, Iterable):
                raise ArgumentError(f"{self._named(number)} cannot be iterated.")
            if any(child is other for other in self.samplers[:number]):
                raise ArgumentError(f"{self._named(number)} is in the mixture twice.")
        ours = (child for child in samplers if isinstance(child, SteppedSampler))
        kinds: set[Yields] = {child.machine.steps.yields for child in ours}
        self.yields = kinds.pop() if len(kinds) == 1 else "anything"
        self._phases = [_Phase(0, self._weights, [0] * len(samplers))]
        self._stream = 0 if keep_order else ranks.rank
        self._schedules: dict[int, Schedule] = {}
        self._children: dict[int, Iterator[Any]] = {}
        self._children_at = 0  # The step that the children's iterators are ready for.
        self._epochs = [0] * len(samplers)

    def weights_at(self, step: int) -> list[int]:
        return self._phases[self._phase_number(step)].weights

    def set_probabilities(self, probabilities: Iterable[float], step: int) -> None:
        self._change(self._checked_weights(probabilities), self._agreed_step(step))

    def _change(self, weights: list[int], step: int) -> None:
        changed = _Phase(step, weights, self._counts(step))
        self._phases = [*(phase for phase in self._phases if phase.start < step), changed]
        self._schedules = {}

    def _checked_weights(self, probabilities: Iterable[float]) -> list[int]:
        given = _listed("probabilities", probabilities)
        shares = [exact_share(f"probabilities[{n}]", value) for n, value in enumerate(given)]
        if len(shares) != len(self.samplers):
            raise ArgumentError(f"{len(shares)} probabilities for {len(self.samplers)} samplers.")
        if not any(shares):
            raise ArgumentError("At least one sampler needs a probability above 0.")
        return integer_weights(shares)

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_children": {}}

    def items(self, step: int, stop: int | None) -> Generator[Any, None, None]:
        if step != self._children_at:
            self._children = {}
        while True:
            number = self._phase_number(step)
            window, first = divmod(step, WINDOW)
            later = [phase.start for phase in self._phases[number + 1 :]]
            end = min([(window + 1) * WINDOW, *later]) - window * WINDOW
            streams = range(self._stream, self._stream + 1)
            counts = self._counts(step)
            for child in (
                self._schedule(number).window(window, streams).drawn[0, first:end].tolist()
            ):
                item = self._next_of(child, counts[child])
                counts[child] += 1
                self._children_at = step = step + 1
                yield item

    def _next_of(self, number: int, count: int) -> Any:
        """The item that follows the first `count` of a child."""
        # Taken out while it runs, so that an iterator that has raised is not asked again.
        child, iterator = self.samplers[number], self._children.pop(number, None)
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
        self._children[number] = iterator
        return item

    def state(self, step: int) -> dict[str, Any]:
        self.require_seekable()
        phases = self._phases[: max(1, bisect_left([p.start for p in self._phases], step))]
        # Unless they keep order, ranks stand at different places of a child until the window ends.
        counts = self._counts(self._agreed_step(step))
        saved = [[phase.start, list(phase.weights), list(phase.counts)] for phase in phases]
        with counted_by_owner():
            children = [c.state_dict(step=n) for c, n in zip(self.samplers, counts, strict=True)]
        return self._settings() | {
            "num_replicas": self.ranks.num_replicas,
            "phases": saved,
            "phases_checksum": json_checksum(saved),
            "samplers": children,
        }

    def restore(self, state: Mapping[str, Any], step: int) -> None:
        self.require_seekable()
        require_same(state, **self._settings())
        agreed = self._agreed_step(step)
        if agreed != step and state["num_replicas"] != self.ranks.num_replicas:
            raise StateError(
                f"The state was saved on {state['num_replicas']} ranks, and there are now "
                f"{self.ranks.num_replicas}. Without keep_order=True, a mixture can change that "
                f"only at a multiple of {WINDOW:,} of its own steps, and it stood at {step:,}."
            )
        if json_checksum(state["phases"]) != state["phases_checksum"]:
            raise StateError("The state is damaged: its phases fail their checksum.")
        if len(state["samplers"]) > len(self.samplers):
            raise StateError(
                f"The state is of {len(state['samplers'])} samplers, and this mixture has "
                f"{len(self.samplers)}. To leave one out, give it probability 0."
            )
        added = [0] * (len(self.samplers) - len(state["samplers"]))
        phases = [_Phase(at, [*ws, *added], [*cs, *added]) for at, ws, cs in state["phases"]]
        self._restore_children(state["samplers"])
        self._phases, self._schedules, self._children = phases, {}, {}
        if phases[-1].weights != self._weights:
            warn(
                "The shares differ from those that the state was saved with, and the mixture goes "
                "on with its own. To keep the saved ones, pass them as `probabilities`."
            )
            self._change(self._weights, agreed)

    def _restore_children(self, states: Sequence[Mapping[str, Any]]) -> None:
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

    def _settings(self) -> dict[str, Any]:
        return {"seed": self.seed, "keep_order": self.keep_order}

    def _agreed_step(self, step: int) -> int:
        """The first step from `step` on by which all ranks have drawn each child equally often."""
        return step if self.keep_order else window_end(step)

    def _phase_number(self, step: int) -> int:
        return bisect_right([phase.start for phase in self._phases], step) - 1

    def _schedule(self, number: int) -> Schedule:
        if number not in self._schedules:
            weights = self._phases[number].weights
            names = [(f"{n:09}", "") for n in range(len(weights))]
            self._schedules[number] = Schedule(derive_key(self.seed, "mixture"), names, weights)
        return self._schedules[number]

    def _counts(self, step: int) -> list[int]:
        """How many items each child yields on this rank before `step`."""
        number = self._phase_number(step)
        phase, schedule = self._phases[number], self._schedule(number)
        now, then = (schedule.counts(at, self._stream) for at in (step, phase.start))
        counts: list[int] = (now - then + phase.counts).tolist()
        return counts

    def require_seekable(self) -> None:
        for number, child in enumerate(self.samplers):
            if isinstance(child, MixtureOfSamplers):
                child._steps.require_seekable()
            elif not _can_seek(child):
                raise StateError(
                    f"{self._named(number)} cannot seek, so the mixture cannot save, restore or "
                    "seek. A child needs seek(step), state_dict(step) and load_state_dict(state)."
                )

    def _named(self, number: int) -> str:
        return f"samplers[{number}] ({type(self.samplers[number]).__name__})"


def _can_seek(sampler: Any) -> bool:
    if isinstance(sampler, MixtureOfSamplers):
        return all(map(_can_seek, sampler.samplers))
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


def _listed(name: str, values: Any) -> list[Any]:
    if isinstance(values, Mapping | str) or not isinstance(values, Iterable):
        raise ArgumentError(f"{name} must be a list, not {values!r}.")
    return list(values)
