"""Which child of a mixture each step takes, and the mixture's state.

Each child is a track of a timeline, with one endless pass and an item a step. So its cursor counts
the items that it has yielded.
"""

import copy
import itertools
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from typing import Any

from mlindex.errors import ArgumentError, StateError, warn, whole_number
from mlindex.order.debts import Debts
from mlindex.order.phase import Cursor, Phase, Rules, Track
from mlindex.order.quotas import integer_weights
from mlindex.order.schedule import DEFAULT_WINDOW, SMALLEST_WINDOW, WINDOW
from mlindex.order.timeline import Timeline, Wanted, first_chance
from mlindex.samplers.mixture.children import Children, listed
from mlindex.samplers.ranks import Ranks
from mlindex.samplers.records.shares import exact_share
from mlindex.samplers.steps import Figures, Steps, damaged, json_checksum, require_same

_PHASES_SAVED = 64  # Once shares change live. Only a seek into the past needs more than the last.
_ENDLESS = 2**63


class MixtureSteps(Steps[Any]):
    kind = "mixture"
    keep_order: bool

    def __init__(
        self,
        ranks: Ranks,
        children: Children,
        probabilities: Iterable[float],
        seed: int,
        keep_order: bool,
        window: int | None,
    ) -> None:
        super().__init__(ranks, seed=seed, keep_order=keep_order)
        self.children, self.yields = children, children.yields
        self._given_window = None if window is None else _checked_window(window)
        self._own = self._weights(probabilities)
        window = self._given_window or DEFAULT_WINDOW
        rules = Rules(seed, "batch" if keep_order else "rank", window=window, purpose="mixture")
        self._timeline = Timeline.of(rules, _wanted(self._own))
        self._changes: dict[int, list[int]] = {}  # The weights that were set live at each step.

    def __copy__(self) -> "MixtureSteps":
        twin = object.__new__(MixtureSteps)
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
        self._changes = {at: w for at, w in self._changes.items() if at < step} | {step: weights}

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

    def state(self, step: int) -> dict[str, Any]:
        self.children.require_seekable()
        timeline = self._timeline
        live = next((w for at, w in reversed(self._changes.items()) if at <= step), None)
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
        window = _checked_window(state.get("window", WINDOW))  # Earlier states all had that one.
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
        self._timeline, self._changes = timeline, {0: weights} if is_live else {}

    def _counts(self, step: int) -> list[int]:
        """The items of each child before `step`.

        Ranks that do not keep order have drawn equally many only at the end of a window.
        """
        phase = self._timeline.phase_at(step)[0]
        return _by_child(phase, [c.offset for c in phase.cursors_at(step)], len(self.children))

    def _weights(self, probabilities: Iterable[float]) -> list[int]:
        given = listed("probabilities", probabilities)
        shares = [exact_share(f"probabilities[{n}]", value) for n, value in enumerate(given)]
        if len(shares) != len(self.children):
            raise ArgumentError(f"{len(shares)} probabilities for {len(self.children)} samplers.")
        if not any(shares):
            raise ArgumentError("At least one sampler needs a probability above 0.")
        return integer_weights(shares)


def _checked_window(value: Any) -> int:
    window = whole_number("window", value, None)
    if not SMALLEST_WINDOW <= window <= WINDOW:
        raise ArgumentError(f"window must be from {SMALLEST_WINDOW} to {WINDOW:,}, not {window:,}.")
    return window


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
