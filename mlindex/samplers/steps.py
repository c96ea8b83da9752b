"""`Steps`: what a sampler yields at each step. Also the envelope that every state has."""

import json
from abc import ABC, abstractmethod
from bisect import bisect_left, bisect_right
from collections.abc import Generator, Mapping
from operator import itemgetter
from typing import Any, ClassVar, Generic, Literal, TypeAlias, TypeVar

import xxhash

from mlindex.errors import ArgumentError, FormatVersionError, StateError, whole_number
from mlindex.order.phase import Epoch
from mlindex.samplers.ranks import Ranks

STATE_VERSION = 3

T = TypeVar("T")
# One position a step, a list for a DataLoader's `batch_sampler`, or a batch as one object. A
# mixture whose children differ, or are not ours, may yield anything.
Yields: TypeAlias = Literal["positions", "position lists", "record lists", "columns", "anything"]
Figures: TypeAlias = dict[str, dict[str, Any]]  # By source, such as its `records` and `passes`.

_LAST_STEP = 2**62
_LATE_STEP = 2**36  # A state at this step holds every stage of a curriculum.
_NAMED_SETTINGS = ("seed", "dataset_length", "shuffle", "endless", "window")


class Steps(ABC, Generic[T]):
    """One rank's items as a function of the step. The sampler that holds it keeps the place.

    Attributes:
        kind: A state loads only into steps of the same kind.
        repeats_epoch: Whether a finished epoch comes again, until `set_epoch` picks another.
        resumes_by_epoch: Whether an epoch's number is all it takes to begin that epoch, as with
            torch's samplers. Like theirs, a running iterator then ignores a seek or a restore.
        held_out: Whether the records are kept for evaluation.
        shuffle: Whether their order is random.
        padding: Whether a rank that would run short in an epoch gets repeats. It is None until the
            caller has chosen, and may be assigned between iterations.
    """

    kind: ClassVar[str]
    yields: Yields
    repeats_epoch: ClassVar[bool] = False
    resumes_by_epoch: ClassVar[bool] = False
    held_out = False
    shuffle = True
    padding: bool | None = None

    def __init__(self, ranks: Ranks, **settings: Any) -> None:
        """`settings` become attributes."""
        self.ranks, self._setting_names = ranks, tuple(settings)
        vars(self).update(settings)

    @property
    def settings(self) -> dict[str, Any]:
        """The values that the constructor's `settings` have now. A state must agree on them."""
        return {name: getattr(self, name) for name in self._setting_names}

    @abstractmethod
    def items(self, step: int, stop: int | None) -> Generator[T, None, None]:
        """The items from `step` up to `stop`, which is its epoch's end. It is closed when done.

        If `padding` is False, it gives None for a step that this rank sits out.
        """

    @abstractmethod
    def state(self, step: int) -> dict[str, Any]:
        """What a state holds besides the step. It must be cheap, and share nothing mutable."""

    @abstractmethod
    def restore(self, state: Mapping[str, Any], step: int) -> None:
        """Check `state`, and then adopt what it holds besides the step."""

    def check_start(self) -> None:
        """Raise if an iteration would give a wrong result. Any state has been loaded by now."""
        return

    def shared_settings(self, step: int) -> dict[str, Any]:
        """What all ranks must agree on at `step`, the likeliest mistakes first."""
        state = self.state(step if self.epoch_at(step) else max(step, _LATE_STEP))
        named = {name: state[name] for name in _NAMED_SETTINGS if name in state}
        if index := getattr(self, "index", None):
            named["index"] = index.fingerprint
        state.pop("epoch", None)  # It follows from the step.
        state.pop("padding", None)  # A trainer may choose it after one rank has looked at a batch.
        return named | {"shares, batch size or other settings": json_checksum(state)}

    def consumed(self, step: int) -> Figures:
        """What all ranks have drawn of each source before `step`, if these steps have sources."""
        return {}

    def sources_in(self, state: Mapping[str, Any]) -> set[str]:
        """Those that were being drawn when `state` was saved, if it is of such steps."""
        return set()

    def epoch_at(self, step: int) -> Epoch | None:
        """The epoch that holds `step`, or None if the steps are endless."""
        return None

    def epoch_start(self, number: int) -> int:
        raise NotImplementedError("Endless steps have no epochs.")

    def own_steps(self, epoch: Epoch) -> int:
        """How many items this rank has in `epoch`."""
        return epoch.stop - epoch.start

    def draw_anew(self) -> None:
        """Hear that steps which were handed out will come again, though nobody has sought them."""
        return

    def stand_at(self, step: int) -> None:
        """Prepare to go on from `step`, or raise if that cannot be exact."""
        return

    @property
    def evaluates(self) -> bool:
        """Whether an epoch is an evaluation, in which each record must count once."""
        return self.held_out or not self.shuffle

    @property
    def repeats_when_left(self) -> bool:
        """Whether training gets the same items again, unasked, after it has left an epoch early."""
        return not (self.evaluates or self.repeats_epoch)

    @property
    def largest_step(self) -> int:
        """The most records that one step draws over all ranks."""
        return self.ranks.num_replicas

    def checked(self, step: Any) -> int:
        number = whole_number("step", step)
        if number > _LAST_STEP // self.largest_step:
            raise ArgumentError(f"Step {number:,} is too far: a job can draw 2^62 records.")
        return number


class Changes(tuple[tuple[int, T], ...]):
    """The steps at which some setting of a job has changed, in order, each with the new value."""

    def before(self, step: int) -> "Changes[T]":
        return Changes(self[: bisect_left(self, step, key=itemgetter(0))])

    def at(self, step: int) -> T | None:
        count = bisect_right(self, step, key=itemgetter(0))
        return self[count - 1][1] if count else None

    def changed(self, step: int, value: T, remembered_from: int = 0) -> "Changes[T]":
        """With `value` from `step` on, and without the changes whose steps are forgotten."""
        first = max(0, bisect_right(self, remembered_from, key=itemgetter(0)) - 1)
        return Changes((*self[first : bisect_left(self, step, key=itemgetter(0))], (step, value)))


def save_state(steps: Steps[Any], step: int) -> dict[str, Any]:
    return {"kind": steps.kind, "state_version": STATE_VERSION, "step": step} | steps.state(step)


def load_state(steps: Steps[Any], state: Mapping[str, Any]) -> int:
    """Restore `steps` and return the state's step, or raise and change nothing."""
    if not isinstance(state, Mapping) or not {"kind", "state_version", "step"} <= state.keys():
        is_loaders = isinstance(state, Mapping) and "mlindex" in state
        raise StateError(
            "This is a Loader's state. Pass it to Loader.load_state_dict."
            if is_loaders
            else "This is not an mlindex sampler's state. Pass what state_dict() gave."
        )
    try:
        if whole_number("state_version", state["state_version"], 1) > STATE_VERSION:
            raise FormatVersionError(
                f"The state has format version {state['state_version']}, and this mlindex "
                f"reads up to {STATE_VERSION}. Upgrade mlindex."
            )
        require_same(state, kind=steps.kind)
        step = steps.checked(state["step"])
        steps.restore(state, step)
    except (KeyError, TypeError, ArgumentError) as error:
        raise damaged(f"{type(error).__name__}: {error}") from error
    return step


def damaged(fault: str) -> StateError:
    return StateError(
        f"The state is damaged: {fault}. Load an earlier checkpoint, and save states in a format "
        "that keeps whole numbers and text exactly, such as JSON."
    )


def json_checksum(value: Any) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(value, separators=(",", ":")).encode())


def require_same(state: Mapping[str, Any], **ours: Any) -> None:
    """Refuse a state that differs in any of these settings."""
    for name, value in ours.items():
        if state[name] != value:
            raise StateError(
                f"The state was saved with {name}={state[name]!r}, and this sampler has "
                f"{name}={value!r}, so the job cannot go on exactly. Make the sampler as it was, "
                "or leave the state unloaded to start the data over."
            )
