"""From what the user has chosen, and what was left open, to the rules of a job."""

from dataclasses import dataclass, replace

from mlindex.errors import ArgumentError
from mlindex.order.phase import Mix, Rules
from mlindex.order.schedule import DEFAULT_WINDOW, WINDOW
from mlindex.samplers.records.arguments import RecordArguments
from mlindex.wording import option


def no_limits_by_rank() -> str:
    return (
        f"{option('max_passes')} needs {option('mix', 'batch')} or 'record': with 'rank', a source "
        "could stop only at the end of a window."
    )


@dataclass(frozen=True)
class Choices:
    """What is None has not been chosen. A loaded state decides it, or else a default.

    `endless_for` is an argument that only an endless job can have, if one was given.
    """

    seed: int
    shuffle: bool
    drop_last: bool
    mix: Mix | None
    endless: bool | None
    window: int | None
    padding: bool | None
    endless_for: str | None

    @classmethod
    def of(cls, given: RecordArguments, seed: int, *, held_out: bool) -> "Choices":
        blend = given.blend
        needs = [*blend.given, *(n for n in ("share_by", "max_passes") if getattr(blend, n))]
        needs += [option("mix", "rank")] if given.mix == "rank" else []
        choices = cls(
            seed,
            bool(given.shuffle),
            bool(given.drop_last),
            given.mix,
            (None if held_out else True) if given.endless is None else bool(given.endless),
            None if given.window is None else int(given.window),
            None if given.padding is None else bool(given.padding),
            needs[0] if needs else None,
        )
        if choices.endless_for:
            choices.require_endless(choices.endless_for)
        if blend.max_passes and given.mix == "rank":
            raise ArgumentError(no_limits_by_rank())
        if choices.padding is False and choices.rules().endless:
            raise ArgumentError(
                f"{option('padding', False)} lets ranks make unequal steps in an epoch, so it "
                f"needs {option('endless', False)}."
            )
        return choices

    def rules(self) -> Rules:
        endless = self.endless_for is not None if self.endless is None else self.endless
        # An epoch is exact with any window, and the largest mixes its partitions best.
        window = self.window or (DEFAULT_WINDOW if endless else WINDOW)
        drop_last = self.drop_last and not endless  # An endless job has no short step to drop.
        return Rules(self.seed, self.mix or "batch", self.shuffle, endless, drop_last, window)

    def completed_by(self, saved: Rules, padding: bool | None) -> "Choices":
        """With a state's values for what has not been chosen."""
        endless = saved.endless or self.endless_for is not None  # Or else the state is refused.
        return replace(
            self,
            mix=self.mix or saved.mix,
            endless=endless if self.endless is None else self.endless,
            window=self.window or saved.window,
            padding=padding if self.padding is None else self.padding,
        )

    def require_endless(self, argument: str) -> None:
        if not self.rules().endless:
            why = option("endless", False)
            why = why if self.endless is False else f"Without {option('endless', True)}, this split"
            raise ArgumentError(
                f"{why} draws each record once an epoch, so it excludes {argument}."
            )

    def refuse_unchosen_end(self) -> None:
        if self.endless is None and self.endless_for:
            raise ArgumentError(
                f"This split is held out, so by default an iteration draws each record once, which "
                f"excludes {self.endless_for}. To evaluate on every record, leave that out. To "
                f"keep it and draw without end, pass {option('endless', True)}."
            )
