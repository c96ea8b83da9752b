"""From the arguments that describe a mix to each source's share, at each stage of a job."""

import decimal
import math
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from fractions import Fraction
from numbers import Real
from typing import Any, TypeAlias

from mlindex.errors import ArgumentError, unknown, warn, whole_number
from mlindex.order.hashing import derive_key
from mlindex.order.schedule import integer_weights
from mlindex.wording import option

Probabilities: TypeAlias = Mapping[str, float] | Mapping[int, Mapping[str, float]]
Shares: TypeAlias = dict[str, Fraction]


@dataclass(frozen=True)
class Blend:
    """Which sources and buckets to draw, and how often. By default all passes take equally long."""

    select_sources: str | Iterable[str] | None = None
    probabilities: Probabilities | None = None
    weights: Mapping[str, float] | None = None
    temperature: float | None = None
    share_by: str | None = None
    max_passes: Mapping[str, float] | None = None
    min_bucket: int | None = None

    @property
    def given(self) -> list[str]:
        """The names of the arguments that set shares."""
        names = ("probabilities", "weights", "temperature")
        return [name for name in names if getattr(self, name) is not None]

    def checked(self, sources: Collection[str]) -> "Blend":
        """This blend in plain values that the caller can no longer change, or an ArgumentError."""
        if len(self.given) > 1:
            raise ArgumentError(f"Pass only one of {' and '.join(self.given)}.")
        if not isinstance(self.share_by, str | None):
            raise ArgumentError(f"share_by must name a field, not be {self.share_by!r}.")
        exact: dict[str, Any] = {}
        if self.select_sources is not None:
            exact["select_sources"] = _selected(self.select_sources, sources)
        if self.probabilities is not None:
            exact["probabilities"] = _curriculum(self.probabilities, sources)
        for name in ("weights", "max_passes"):
            if getattr(self, name) is not None:
                exact[name] = _by_source(name, getattr(self, name), sources)
        if self.temperature is not None:
            exact["temperature"] = exact_share("temperature", self.temperature)
            if not exact["temperature"]:
                raise ArgumentError("temperature must be above 0.")
        if self.min_bucket is not None:
            exact["min_bucket"] = whole_number("min_bucket", self.min_bucket, 1)
        return replace(self, **exact)

    def digest(self) -> str:
        """Equal for checked blends that ask for the same shares, whatever the data."""
        stages: Mapping[Any, Any] = self.probabilities or {}
        parts = [
            None if self.select_sources is None else sorted(set(self.select_sources)),
            [(start, _normalised(stages[start])) for start in sorted(stages)],
            sorted((name, str(weight)) for name, weight in (self.weights or {}).items()),
            str(self.temperature),
            self.share_by,
        ]
        return f"{derive_key(repr(parts)):016x}"


def exact_share(name: str, value: Any) -> Fraction:
    """The argument `value` as it was written, so that 0.7 and 0.3 mix exactly as 7 and 3 do."""
    if hasattr(value, "item") and getattr(value, "ndim", None) == 0:  # NumPy's and torch's scalars
        value = value.item()
    is_number = isinstance(value, float | int | Real) and not isinstance(value, bool)
    if not is_number or not 0 <= value < math.inf:
        raise ArgumentError(f"{name} must be a finite number of at least 0, not {value!r}.")
    if isinstance(value, int | Fraction):
        return Fraction(value)
    return Fraction(decimal.Decimal(str(value)))


def shares_by_stage(
    blend: Blend, sources: Collection[str], size: Callable[[str], Fraction]
) -> dict[int, Shares]:
    """Of a checked `blend`, each first step with the shares that are above 0 from there on.

    `sources` are those that have records. `size` is asked only for those that may be drawn.
    """
    chosen = sources if blend.select_sources is None else set(blend.select_sources)
    selected = [name for name in sources if name in chosen]
    stages: Mapping[Any, Any] = blend.probabilities or {0: _by_size(blend, selected, size)}
    found = {}
    for start, stage in stages.items():
        found[start] = {name: stage[name] for name in selected if stage.get(name)}
        if not found[start]:
            when = f" from step {start:,}" if len(stages) > 1 else ""
            raise ArgumentError(f"No source has both records and a share above 0{when}.")
    return found


def _selected(names: Any, sources: Collection[str]) -> list[str]:
    chosen = [names] if isinstance(names, str) or not isinstance(names, Iterable) else list(names)
    if not chosen:
        raise ArgumentError("select_sources is empty. Leave it out to draw from all sources.")
    _require_known(chosen, sources)
    return chosen


def _curriculum(given: Any, sources: Collection[str]) -> dict[int, Shares]:
    is_curriculum = isinstance(given, Mapping) and any(
        isinstance(v, Mapping) for v in given.values()
    )
    stages = {}
    for key, stage in given.items() if is_curriculum else [(0, given)]:
        # JSON has only text for keys.
        number = int(key) if isinstance(key, str) and key.isdecimal() else key
        start = whole_number("A curriculum's first step", number)
        name = f"probabilities[{key!r}]" if is_curriculum else "probabilities"
        stages[start] = _by_source(name, stage, sources)
    if 0 not in stages:
        raise ArgumentError(f"A curriculum must begin at step 0, not at {min(stages):,}.")
    return stages


def _by_source(argument: str, given: Any, sources: Collection[str]) -> Shares:
    if not isinstance(given, Mapping):
        raise ArgumentError(f"{argument} must map source names to numbers, not be {given!r}.")
    _require_known(given, sources)
    return {name: exact_share(f"{argument}[{name!r}]", value) for name, value in given.items()}


def _by_size(blend: Blend, selected: list[str], size: Callable[[str], Fraction]) -> Shares:
    factors: Mapping[str, Any] = blend.weights or {}
    sizes = {name: factors.get(name, 1) * size(name) for name in selected if factors.get(name) != 0}
    if blend.temperature is None or not any(sizes.values()):
        return sizes
    if len(sizes) == 1:
        warn(
            f"{option('temperature')} balances sources, and only {selected[0]!r} is drawn. To "
            "balance its languages or classes, build with `--source-by FIELD`."
        )
    largest, temperature = max(sizes.values()), Fraction(blend.temperature)
    return {name: _root(size / largest, temperature) for name, size in sizes.items()}


def _root(ratio: Fraction, degree: Fraction) -> Fraction:
    """`ratio ** (1 / degree)` in decimal arithmetic, which unlike `pow` is the same everywhere."""
    if not ratio or degree == 1:
        return ratio
    context = decimal.Context(prec=30, rounding=decimal.ROUND_HALF_EVEN, Emin=-300, traps=[])
    logarithm = context.ln(context.divide(ratio.numerator, ratio.denominator))
    exponent = context.divide(context.multiply(logarithm, degree.denominator), degree.numerator)
    return Fraction(context.exp(exponent))


def _normalised(shares: Shares) -> list[tuple[str, int]]:
    weights = zip(shares, integer_weights(list(shares.values())), strict=True)
    return sorted((name, weight) for name, weight in weights if weight)


def _require_known(names: Iterable[Any], sources: Collection[str]) -> None:
    for name in names:
        if not isinstance(name, str) or name not in sources:
            raise unknown("source", name, sources)
