"""From the arguments that describe a mix to each source's share, at each stage of a job.

Wherever those name a source, they may name a *folder* of sources: "web" for "web/en" and "web/de".
Once checked, such a name ends in a slash. A source belongs to the longest name that fits it.
"""

import decimal
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any, TypeAlias

from mlindex.errors import ArgumentError, unknown, whole_number
from mlindex.order.hashing import derive_key
from mlindex.order.quotas import integer_weights
from mlindex.samplers.arguments import exact_share
from mlindex.wording import option

Probabilities: TypeAlias = Mapping[str, float] | Mapping[int, Mapping[str, float]]
Shares: TypeAlias = dict[str, Fraction]


@dataclass(frozen=True, kw_only=True)
class Blend:
    """Which sources to draw, and how often. By default all passes take equally long."""

    select_sources: str | Iterable[str] | None = None
    probabilities: Probabilities | None = None
    weights: Mapping[str, float] | None = None
    temperature: float | None = None
    share_by: str | None = None
    max_passes: Mapping[str, float] | None = None

    @property
    def given(self) -> list[str]:
        """The names of the arguments that set shares."""
        names = ("probabilities", "weights", "temperature")
        return [name for name in names if getattr(self, name) is not None]

    def checked(self, sources: Collection[str]) -> "CheckedBlend":
        """This blend in plain values that the caller can no longer change, or an ArgumentError."""
        if len(self.given) > 1:
            raise ArgumentError(f"Pass only one of {' and '.join(self.given)}.")
        if not isinstance(self.share_by, str | None):
            raise ArgumentError(f"share_by must name a field, not be {self.share_by!r}.")
        names = _Names(sources)
        limits = names.shares("max_passes", {} if self.max_passes is None else self.max_passes)
        blend = CheckedBlend(
            None if self.select_sources is None else names.selection(self.select_sources),
            {} if self.probabilities is None else names.curriculum(self.probabilities),
            {} if self.weights is None else names.shares("weights", self.weights),
            None if self.temperature is None else exact_share("temperature", self.temperature),
            self.share_by,
            {name: limits[key] for name in sources if (key := owner(name, limits)) is not None},
        )
        if blend.temperature == 0:
            raise ArgumentError("temperature must be above 0.")
        if blend.temperature not in (None, 1) and len(sources) == 1:
            raise ArgumentError(
                f"{option('temperature')} balances sources, and this index has only one. To "
                "balance its languages or classes, build with `--source-by FIELD`. Otherwise "
                "leave it out."
            )
        return blend


@dataclass(frozen=True)
class CheckedBlend:
    """`curriculum` has the probabilities from each first step on. `max_passes` has no folders."""

    selected: frozenset[str] | None
    curriculum: Mapping[int, Shares]
    weights: Shares
    temperature: Fraction | None
    share_by: str | None
    max_passes: Shares

    @property
    def starts(self) -> list[int]:
        """The first step of each stage."""
        return list(self.curriculum) or [0]

    def selects(self, source: str) -> bool:
        return self.selected is None or owner(source, self.selected) is not None

    def names(self, source: str) -> bool:
        """Whether the user has chosen `source`, or has given it a share."""
        given = (self.selected or (), self.weights, *self.curriculum.values())
        return any(owner(source, names) is not None for names in given)

    def stage(self, start: int) -> Shares:
        """The probabilities from step `start` on, or else the weights."""
        return self.curriculum[start] if self.curriculum else self.weights

    def drawn(self, start: int, sources: Iterable[str]) -> list[str]:
        """Those of `sources` that have a share above 0 in a stage."""
        stage, found = self.stage(start), []
        for name in filter(self.selects, sources):
            key = owner(name, stage)
            if not self.curriculum if key is None else stage[key]:
                found.append(name)
        return found

    def shares(self, start: int, sizes: Mapping[str, Fraction]) -> Shares:
        """A stage's shares that are above 0, given the sizes of the sources that are `drawn`."""
        if not sizes:
            when = f" from step {start:,}" if len(self.starts) > 1 else ""
            raise ArgumentError(f"No source has both records and a share above 0{when}.")
        if self.temperature is not None:
            largest = max(sizes.values())
            roots = {name: _root(size / largest, self.temperature) for name, size in sizes.items()}
            return {name: root for name, root in roots.items() if root}
        stage = self.stage(start)
        keys = {name: owner(name, stage) or name for name in sizes}
        if not self.curriculum:
            return {name: stage.get(key, 1) * sizes[name] for name, key in keys.items()}
        folders = defaultdict[str, Fraction](Fraction)
        for name in (name for name, key in keys.items() if name != key):
            folders[keys[name]] += sizes[name]
        return {
            name: stage[key] if name == key else stage[key] * sizes[name] / folders[key]
            for name, key in keys.items()
        }

    def with_probabilities(self, given: Probabilities, sources: Collection[str]) -> "CheckedBlend":
        """This blend with the probabilities `given` in place of its own shares."""
        blend = replace(self, curriculum=_Names(sources).curriculum(given), weights={})
        for stage in blend.curriculum.values() if self.selected is not None else ():
            reached = {owner(name, stage) for name in sources if self.selects(name)}
            for name in (name for name, share in stage.items() if share and name not in reached):
                raise ArgumentError(f"Source {name!r} has a share, but is not in select_sources.")
        return replace(blend, temperature=None)

    def digest(self) -> str:
        """Equal for blends that ask for the same shares, whatever the data."""
        parts = [
            None if self.selected is None else sorted(self.selected),
            [(start, _normalised(stage)) for start, stage in sorted(self.curriculum.items())],
            sorted((name, str(weight)) for name, weight in self.weights.items()),
            str(self.temperature),
            self.share_by,
        ]
        return f"{derive_key(repr(parts)):016x}"


def owner(source: str, names: Collection[str]) -> str | None:
    """Which of the checked `names` stands for `source`."""
    if source in names:
        return source
    return next((folder for folder in _folders_of(source) if folder in names), None)


class _Names:
    """Checks arguments that name `sources` or their folders."""

    def __init__(self, sources: Collection[str]) -> None:
        self._sources = sources
        self._folders = {folder for name in sources for folder in _folders_of(name)}

    def selection(self, names: Any) -> frozenset[str]:
        is_one = isinstance(names, str) or not isinstance(names, Iterable)
        chosen = frozenset(map(self._checked, [names] if is_one else names))
        if not chosen:
            raise ArgumentError("select_sources is empty. Leave it out to draw from all sources.")
        return chosen

    def curriculum(self, given: Any) -> dict[int, Shares]:
        is_curriculum = isinstance(given, Mapping) and any(
            isinstance(v, Mapping) for v in given.values()
        )
        stages = {}
        for key, stage in given.items() if is_curriculum else [(0, given)]:
            # JSON has only text for keys.
            number = int(key) if isinstance(key, str) and key.isdecimal() else key
            start = whole_number("A curriculum's first step", number)
            name = f"probabilities[{key!r}]" if is_curriculum else "probabilities"
            stages[start] = self.shares(name, stage)
        if 0 not in stages:
            raise ArgumentError(f"A curriculum must begin at step 0, not at {min(stages):,}.")
        return stages

    def shares(self, argument: str, given: Any) -> Shares:
        if not isinstance(given, Mapping):
            raise ArgumentError(
                f"{argument} must map source names to numbers, not be {given!r:.80}. For a weight "
                "for each record, build the index with --repeat."
            )
        return {
            self._checked(name): exact_share(f"{argument}[{name!r}]", value)
            for name, value in given.items()
        }

    def _checked(self, name: Any) -> str:
        if isinstance(name, str) and name in self._sources:
            return name
        if isinstance(name, str) and (folder := f"{name.removesuffix('/')}/") in self._folders:
            return folder
        raise unknown("source", name, self._sources)


def _folders_of(source: str) -> Iterable[str]:
    """The innermost first."""
    while (cut := source.rfind("/")) >= 0:
        source = source[:cut]
        yield f"{source}/"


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
