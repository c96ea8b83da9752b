"""The shares that `set_probabilities` has given a job, which its states carry on."""

from bisect import bisect_left, bisect_right
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any, NamedTuple

from mlindex.errors import ArgumentError
from mlindex.samplers.records.shares import Blend, Probabilities, Shares
from mlindex.samplers.records.state_codec import damaged


class _Change(NamedTuple):
    step: int
    curriculum: Mapping[int, Shares] | None


@dataclass(frozen=True)
class LiveShares:
    """Each change of shares, live or at a Loader's restart. From the first on, phases keep debts.

    A change without a curriculum stands for the constructor's shares.
    """

    changes: tuple[_Change, ...] = ()

    @classmethod
    def restored(cls, state: Mapping[str, Any], digest: str) -> "LiveShares":
        """What goes on from `state` in a sampler whose constructor's shares have this `digest`."""
        if state.get("shares_digest", digest) != digest:
            return cls((_Change(0, None),))
        if not state.get("keeps_debts"):
            return cls()
        try:
            curriculum = {
                int(start): {name: Fraction(share) for name, share in stage.items()}
                for start, stage in state.get("live_shares", {}).items()
            }
        except (AttributeError, ValueError, ZeroDivisionError):
            raise damaged("its live shares cannot be read") from None
        return cls((_Change(0, curriculum or None),))

    @property
    def latest(self) -> Any:
        """The probabilities that replace the constructor's, or None."""
        return self.changes[-1].curriculum if self.changes else None

    def changed(self, step: int, curriculum: Any, remembered_from: int) -> "LiveShares":
        """With `curriculum` from `step` on, and without the changes whose steps are forgotten."""
        first = max(0, bisect_right(self.changes, remembered_from, key=_step) - 1)
        kept = self.changes[first : bisect_left(self.changes, step, key=_step)]
        return LiveShares((*kept, _Change(step, curriculum)))

    def written(self, step: int) -> dict[str, Any]:
        """What a state at `step` holds of this. Shares are text, so that they stay exact."""
        count = bisect_right(self.changes, step, key=_step)
        if not count:
            return {}
        stages = {
            str(start): {name: str(share) for name, share in stage.items()}
            for start, stage in (self.changes[count - 1].curriculum or {}).items()
        }
        return {"keeps_debts": True} | ({"live_shares": stages} if stages else {})


def live_blend(own: Blend, probabilities: Probabilities, sources: Collection[str]) -> Blend:
    """The constructor's blend, checked, with `probabilities` in place of its `own` shares."""
    if probabilities is None:
        raise ArgumentError("probabilities must map source names to numbers, not be None.")
    blend = replace(
        own, select_sources=None, probabilities=probabilities, weights=None, temperature=None
    ).checked(sources)
    stages: Mapping[Any, Any] = blend.probabilities or {}
    for name in (name for stage in stages.values() for name in stage if stage[name]):
        if own.select_sources is not None and name not in own.select_sources:
            raise ArgumentError(f"Source {name!r} has a share, but is not in select_sources.")
    return blend


def _step(change: _Change) -> int:
    return change.step
