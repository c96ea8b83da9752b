"""Which child of a mixture each step takes, and the mixture's state."""

from collections.abc import Generator, Iterable, Mapping
from typing import Any

from mlindex.errors import ArgumentError, StateError, warn
from mlindex.order.schedule import WINDOW, integer_weights
from mlindex.order.timeline import Timeline, first_chance
from mlindex.samplers.mixture import phases
from mlindex.samplers.mixture.children import Children, listed
from mlindex.samplers.ranks import Ranks
from mlindex.samplers.records.shares import exact_share
from mlindex.samplers.records.state_codec import damaged, json_checksum
from mlindex.samplers.steps import Steps, require_same

_PHASES_SAVED = 64  # Once shares change live. Only a seek into the past needs more than the last.


class MixtureSteps(Steps[Any]):
    kind = "mixture"

    def __init__(
        self,
        ranks: Ranks,
        children: Children,
        probabilities: Iterable[float],
        seed: int,
        keep_order: bool,
    ) -> None:
        super().__init__(ranks)
        self.children, self.yields = children, children.yields
        self._settings = {"seed": seed, "keep_order": keep_order}
        self._own = self._weights(probabilities)
        self._timeline = Timeline.of(phases.rules_of(seed, keep_order), phases.wanted(self._own))
        self._changes: dict[int, list[int]] = {}  # The weights that were set live at each step.
        self._chooser = 0 if keep_order else ranks.rank

    def items(self, step: int, stop: int | None) -> Generator[Any, None, None]:
        if step != self.children.ready_for:
            self.children.stop()
        while True:
            phase, end = self._timeline.phase_at(step)
            steps = range(step, step + WINDOW if end is None else end)
            schedule = self._timeline.schedule_at(step)
            drawn, turns = schedule.deal(steps, range(self._chooser, self._chooser + 1))
            for track, turn in zip(drawn[0].tolist(), turns[0].tolist(), strict=True):
                child, before = phases.child_of(phase.tracks[track]), phase.cursors[track].offset
                item = self.children.next_of(child, before + turn)
                self.children.ready_for = step = step + 1
                yield item

    def weights_at(self, step: int) -> list[int]:
        return phases.weights_of(self._timeline.phase_at(step)[0], len(self.children))

    def set_probabilities(self, probabilities: Iterable[float], step: int) -> None:
        weights = self._weights(probabilities)
        self._timeline = self._timeline.continued(step, phases.wanted(weights, keep_debts=True))
        self._changes = {at: w for at, w in self._changes.items() if at < step} | {step: weights}

    def loader_state(self) -> dict[str, Any]:
        return {"own_weights": json_checksum(self._own)}

    def state(self, step: int) -> dict[str, Any]:
        self.children.require_seekable()
        size, timeline = len(self.children), self._timeline
        live = next((w for at, w in reversed(self._changes.items()) if at <= step), None)
        earlier = timeline.before(step)[-_PHASES_SAVED if live else 0 :]
        saved = [phases.encode(phase, size) for phase in earlier]
        # Unless they keep order, ranks stand at different places of a child until the window ends.
        agreed = first_chance(timeline.rules, step)
        phase = timeline.phase_at(agreed)[0]
        counts = phases.by_child(phase, [c.offset for c in phase.cursors_at(agreed)], size)
        state = self._settings | {
            "num_replicas": self.ranks.num_replicas,
            "phases": saved,
            "phases_checksum": json_checksum(saved),
            "samplers": self.children.states(counts),
        }
        if live is None:
            return state
        return state | self.loader_state() | {"live_weights": [*map(str, live)], "state_version": 2}

    def restore(self, state: Mapping[str, Any], step: int) -> None:
        self.children.require_seekable()
        require_same(state, **self._settings)
        rules, size, ranks = self._timeline.rules, len(self.children), self.ranks.num_replicas
        if first_chance(rules, step) != step and state["num_replicas"] != ranks:
            raise StateError(
                f"The state was saved on {state['num_replicas']} ranks, and there are now {ranks}. "
                "Without keep_order=True, a mixture can change that only at a multiple of "
                f"{WINDOW:,} of its own steps, and it stood at {step:,}."
            )
        if json_checksum(state["phases"]) != state["phases_checksum"]:
            raise damaged("its phases fail their checksum")
        if len(state["samplers"]) > size:
            raise StateError(
                f"The state is of {len(state['samplers'])} samplers, and this mixture has {size}. "
                "To leave one out, give it probability 0."
            )
        saved = Timeline([phases.decode(item, rules) for item in state["phases"]])
        # Shares that were set live go on, unless the constructor's have been changed.
        is_changed = state.get("own_weights") not in (None, json_checksum(self._own))
        is_live = "live_weights" in state and not is_changed
        weights = list(map(int, state["live_weights"])) if is_live else self._own
        keep_debts = is_live or is_changed
        timeline = saved.continued(step, phases.wanted(weights, keep_debts=keep_debts))
        if not is_live and phases.weights_of(saved.phases[-1], size) != weights:
            warn(
                "The shares differ from those that the state was saved with, and the mixture goes "
                "on with its own. To keep the saved ones, pass them as `probabilities`."
            )
        self.children.restore(state["samplers"])
        self._timeline, self._changes = timeline, {0: weights} if keep_debts else {}

    def _weights(self, probabilities: Iterable[float]) -> list[int]:
        given = listed("probabilities", probabilities)
        shares = [exact_share(f"probabilities[{n}]", value) for n, value in enumerate(given)]
        if len(shares) != len(self.children):
            raise ArgumentError(f"{len(shares)} probabilities for {len(self.children)} samplers.")
        if not any(shares):
            raise ArgumentError("At least one sampler needs a probability above 0.")
        return integer_weights(shares)
