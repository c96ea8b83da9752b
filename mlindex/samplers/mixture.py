"""`MixtureOfSamplers`: which child each step takes, drawing that one's item, and the state."""

import copy
import itertools
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from typing import Any

from mlindex.errors import ArgumentError, StateError, warn, whole_number
from mlindex.order.phase import Cursor, Phase, Rules, Track
from mlindex.order.quotas import integer_weights
from mlindex.order.schedule import DEFAULT_WINDOW, WINDOW, Debts
from mlindex.order.timeline import Timeline, Wanted, first_chance
from mlindex.samplers.arguments import checked_window, exact_share, explains_unknown_arguments
from mlindex.samplers.base import SteppedSampler, described_shares
from mlindex.samplers.ranks import Ranks, find_ranks
from mlindex.samplers.steps import (
    Changes,
    Figures,
    Steps,
    Yields,
    damaged,
    json_checksum,
    require_same,
)

_END = object()
_TO_SEEK = ("seek", "state_dict", "load_state_dict")

_PHASES_SAVED = 64  # Once shares change live. Only a seek into the past needs more than the last.
_ENDLESS = 2**63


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

    _steps: "_MixtureSteps"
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
        children = _Children(_listed("samplers", samplers))
        probabilities = _listed("probabilities", probabilities)
        steps = _MixtureSteps(ranks, children, probabilities, seed, keep_order, window)
        super().__init__(steps, seed=seed, keep_order=keep_order, probabilities=probabilities)

    @property
    def samplers(self) -> list[Any]:
        return self._steps.children.samplers

    @samplers.setter
    def samplers(self, samplers: list[Any]) -> None:
        if "_steps" in vars(self):  # A subclass may assign before it calls our constructor.
            self._steps.children = _Children(samplers)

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


class _Children:
    """The samplers of a mixture: drawing their items, and saving and restoring them together."""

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

    def __copy__(self) -> "_Children":
        """Children with places of their own."""
        twin = _Children([c if isinstance(c, Iterator) else copy.copy(c) for c in self.samplers])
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
        if place != (count, getattr(child, "step", None)) and not self._unseekable([number]):
            iterator = None
        item = _END if iterator is None else next(iterator, _END)
        if iterator is None or item is _END:
            if not self._unseekable([number]):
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
        saved = self.sources_in(states)
        for number, own in self.sources_in(before[: len(states)]).items():
            # It would take another child's state for a change of sources, and start its own again.
            if not own & saved[number] and any(own & other for other in saved.values()):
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

    def sources_in(self, states: Sequence[Mapping[str, Any]]) -> dict[int, set[str]]:
        own = self.own_steps()
        return {n: own[n].sources_in(state) for n, state in enumerate(states) if n in own}

    def require_seekable(self) -> None:
        if name := self._unseekable(range(len(self))):
            raise StateError(
                f"{name} cannot seek, so the mixture cannot save, restore or seek. A child needs "
                "seek(step), state_dict(step) and load_state_dict(state)."
            )

    def _unseekable(self, numbers: Iterable[int]) -> str | None:
        """The first of these children that cannot seek, or the one inside it if it is a mixture."""
        for number in numbers:
            if isinstance(child := self.samplers[number], MixtureOfSamplers):
                if name := child._steps.children._unseekable(range(len(child.samplers))):
                    return name
            elif not all(hasattr(child, method) for method in _TO_SEEK):
                return self._named(number)
        return None

    def _named(self, number: int) -> str:
        return f"samplers[{number}] ({type(self.samplers[number]).__name__})"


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


class _MixtureSteps(Steps[Any]):
    """Each child is a track of a timeline, with one endless pass and an item a step.

    So its cursor counts the items that it has yielded.
    """

    kind = "mixture"
    keep_order: bool

    def __init__(
        self,
        ranks: Ranks,
        children: _Children,
        probabilities: Iterable[float],
        seed: int,
        keep_order: bool,
        window: int | None,
    ) -> None:
        super().__init__(ranks, seed=seed, keep_order=keep_order)
        self.children, self.yields = children, children.yields
        self._given_window = None if window is None else checked_window(window)
        self._own = self._weights(probabilities)
        window = self._given_window or DEFAULT_WINDOW
        rules = Rules(seed, "batch" if keep_order else "rank", window=window, purpose="mixture")
        self._timeline = Timeline.of(rules, _wanted(self._own))
        self._live = Changes[list[int]]()  # The weights that `set_probabilities` has given.

    def __copy__(self) -> "_MixtureSteps":
        twin = object.__new__(_MixtureSteps)
        vars(twin).update(vars(self), children=copy.copy(self.children))
        return twin

    def items(self, step: int, stop: int | None) -> Generator[Any, None, None]:
        return (self.children.next_of(child, count) for child, count in self._turns(step))

    def _turns(self, step: int) -> Iterator[tuple[int, int]]:
        """For each of this rank's steps from `step` on, its child and that one's items so far."""
        chooser = 0 if self.keep_order else self.ranks.rank
        while True:
            phase, end = self._timeline.phase_at(step)
            steps = range(step, step + WINDOW if end is None else end)
            schedule = self._timeline.schedule_at(step)
            drawn, turns = schedule.deal(steps, range(chooser, chooser + 1))
            for track, turn in zip(drawn[0].tolist(), turns[0].tolist(), strict=True):
                yield _child_of(phase.tracks[track]), phase.cursors[track].offset + turn
                step += 1

    def weights_at(self, step: int) -> list[int]:
        return _weights_of(self._timeline.phase_at(step)[0], len(self.children))

    def set_probabilities(self, probabilities: Iterable[float], step: int) -> None:
        weights = self._weights(probabilities)
        self._timeline = self._timeline.continued(step, _wanted(weights))
        self._live = self._live.changed(step, weights, self._timeline.phases[0].start)

    def shared_settings(self, step: int) -> dict[str, Any]:
        rules = self._timeline.rules
        agreed = first_chance(rules, step)
        shares, counts = json_checksum(self.weights_at(agreed)), self._counts(agreed)
        found = self.settings | {"window": rules.window, "shares": shares}
        for number, steps in self.children.own_steps().items():
            own = steps.shared_settings(counts[number]) if steps.ranks.checked else {}
            found |= {f"samplers[{number}] {name}": value for name, value in own.items()}
        return found

    def consumed(self, step: int) -> Figures:
        """Each source is named after its child's number, as two indexes may share a name."""
        in_window = 0 if self.keep_order else step % self._timeline.rules.window
        counts = self._counts(step - in_window)
        if self.ranks.num_replicas == 1:  # Several ranks are level only where a window ends.
            for child, _ in itertools.islice(self._turns(step - in_window), in_window):
                counts[child] += 1
        return {
            f"{number}/{source}": figures
            for number, steps in self.children.own_steps().items()
            for source, figures in steps.consumed(counts[number]).items()
        }

    def sources_in(self, state: Mapping[str, Any]) -> set[str]:
        return set[str]().union(*self.children.sources_in(state.get("samplers", ())).values())

    def state(self, step: int) -> dict[str, Any]:
        self.children.require_seekable()
        timeline, live = self._timeline, self._live.at(step)
        earlier = timeline.before(step)[-_PHASES_SAVED if live else 0 :]
        saved = [_encoded(phase, len(self.children)) for phase in earlier]
        state = self.settings | {
            "window": timeline.rules.window,
            "num_replicas": self.ranks.num_replicas,
            "own_weights": json_checksum(self._own),
            "phases": saved,
            "phases_checksum": json_checksum(saved),
            "samplers": self.children.states(self._counts(first_chance(timeline.rules, step))),
        }
        return state if live is None else state | {"live_weights": list(map(str, live))}

    def restore(self, state: Mapping[str, Any], step: int) -> None:
        self.children.require_seekable()
        window = checked_window(state.get("window", WINDOW))  # Earlier states all had that one.
        require_same(
            {**state, "window": window}, **self.settings, window=self._given_window or window
        )
        rules = self._timeline.rules._replace(window=window)
        size, ranks = len(self.children), self.ranks.num_replicas
        if first_chance(rules, step) != step and state["num_replicas"] != ranks:
            raise StateError(
                f"The state was saved on {state['num_replicas']} ranks, and there are now {ranks}. "
                "Without keep_order=True, a mixture can change that only at a multiple of "
                f"{window:,} of its own steps, and it stood at {step:,}."
            )
        if json_checksum(state["phases"]) != state["phases_checksum"]:
            raise damaged("its phases fail their checksum")
        if len(state["samplers"]) > size:
            raise StateError(
                f"The state is of {len(state['samplers'])} samplers, and this mixture has {size}. "
                "To leave one out, give it probability 0."
            )
        saved = Timeline([_decoded(item, rules) for item in state["phases"]])
        # Shares that were set live go on, unless the constructor's have been changed.
        is_live = "live_weights" in state and state["own_weights"] == json_checksum(self._own)
        weights = list(map(int, state["live_weights"])) if is_live else self._own
        timeline = saved.continued(step, _wanted(weights))
        if not is_live and _weights_of(saved.phases[-1], size) != weights:
            warn(
                "The shares differ from those that the state was saved with, and the mixture goes "
                "on with its own. To keep the saved ones, pass them as `probabilities`."
            )
        self.children.restore(state["samplers"])
        self._timeline, self._live = timeline, Changes([(0, weights)] if is_live else [])

    def _counts(self, step: int) -> list[int]:
        """The items of each child before `step`.

        Ranks that do not keep order have drawn equally many only at the end of a window.
        """
        phase = self._timeline.phase_at(step)[0]
        return _by_child(phase, [c.offset for c in phase.cursors_at(step)], len(self.children))

    def _weights(self, probabilities: Iterable[float]) -> list[int]:
        given = _listed("probabilities", probabilities)
        shares = [exact_share(f"probabilities[{n}]", value) for n, value in enumerate(given)]
        if len(shares) != len(self.children):
            raise ArgumentError(f"{len(shares)} probabilities for {len(self.children)} samplers.")
        if not any(shares):
            raise ArgumentError("At least one sampler needs a probability above 0.")
        return integer_weights(shares)


def _wanted(weights: Sequence[int]) -> Wanted:
    tracks = [_track(child, weight) for child, weight in enumerate(weights) if weight]
    return Wanted({0: tracks})


def _track(child: int, weight: int) -> Track:
    return Track(f"{child:09}", None, "", _ENDLESS, run_rows=1, lanes=1, batch=1, weight=weight)


def _child_of(track: Track) -> int:
    return int(track.source)


def _by_child(phase: Phase, values: Sequence[int], children: int) -> list[int]:
    """`values`, which are in the order of the phase's tracks, in that of the children."""
    known = dict(zip(map(_child_of, phase.tracks), values, strict=True))
    return [known.get(child, 0) for child in range(children)]


def _weights_of(phase: Phase, children: int) -> list[int]:
    return _by_child(phase, [track.weight for track in phase.tracks], children)


def _encoded(phase: Phase, children: int) -> list[Any]:
    """`[start, weights, counts]`, and then the debts if the phase keeps any."""
    counts = _by_child(phase, [cursor.offset for cursor in phase.cursors], children)
    debts = phase.debts
    owed = [_by_child(phase, debts.owed, children), debts.repaying] if debts else []
    return [phase.start, _weights_of(phase, children), counts, *owed]


def _decoded(item: Sequence[Any], rules: Rules) -> Phase:
    start, weights, counts, *owed = item
    tracks = tuple(_track(child, weight) for child, weight in enumerate(weights))
    cursors = tuple(Cursor.beginning(0, t).at(n) for t, n in zip(tracks, counts, strict=True))
    debts = Debts(tuple(owed[0]), owed[1]) if owed else None
    return Phase(rules, start, tracks, cursors, debts=debts)
