"""From the arguments that describe a mix to the tracks of each of its stages."""

import decimal
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from numbers import Real
from typing import Any, TypeAlias

from mlindex.errors import ArgumentError, unknown, whole_number
from mlindex.index.root import SourceMeta
from mlindex.order.lanes import choose_lanes
from mlindex.order.phase import PartitionName, Rules, Track
from mlindex.order.schedule import integer_weights
from mlindex.order.timeline import Stages

BatchSize: TypeAlias = int | Mapping[Any, int]
Probabilities: TypeAlias = Mapping[str, float] | Mapping[int, Mapping[str, float]]
_Shares: TypeAlias = dict[str, Fraction]


@dataclass(frozen=True)
class Blend:
    """Which sources to draw, and how often. By default all their passes take equally long."""

    select_sources: str | Iterable[str] | None = None
    probabilities: Probabilities | None = None
    weights: Mapping[str, float] | None = None
    temperature: float | None = None

    @property
    def given(self) -> list[str]:
        """The names of the arguments that set shares."""
        names = ("probabilities", "weights", "temperature")
        return [name for name in names if getattr(self, name) is not None]


def exact_share(name: str, value: Any) -> Fraction:
    """The argument `value` as it was written, so that 0.7 and 0.3 mix exactly as 7 and 3 do."""
    if hasattr(value, "item") and getattr(value, "ndim", None) == 0:  # NumPy's and torch's scalars
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= float(value) < math.inf:
        raise ArgumentError(f"{name} must be a finite number of at least 0, not {value!r}.")
    return Fraction(str(value))


def plan_stages(
    sources: Sequence[SourceMeta],
    blend: Blend,
    batch_size: BatchSize,
    num_replicas: int,
    lanes: int,
    rules: Rules,
) -> Stages:
    """The tracks that are drawn from each first step on. Bad arguments are refused here."""
    by_name = {source.name: source for source in sources}
    selected = _selected(by_name, blend.select_sources)
    local = _BatchSizes(batch_size, by_name)
    if len(blend.given) > 1:
        raise ArgumentError(f"Pass only one of {' and '.join(blend.given)}.")
    if blend.probabilities is not None:
        explicit = blend.select_sources is not None
        shares = _probabilities(blend.probabilities, by_name, selected, explicit)
    else:
        shares = {0: _by_size(blend, by_name, selected, local)}
    stages = {}
    for start, stage in shares.items():
        when = f" from step {start:,}" if len(shares) > 1 else ""
        if not any(stage.values()):
            raise ArgumentError(f"No source has both records and a share above 0{when}.")
        drawn = {name: stage[name] for name in by_name if stage.get(name)}
        tracks = _tracks(drawn, by_name, local, num_replicas, lanes if rules.shuffle else None)
        # The order of the index's sources matters only to an epoch in row order.
        in_row_order = not (rules.shuffle or rules.endless)
        stages[start] = tracks if in_row_order else sorted(tracks, key=lambda track: track.name)
    return stages


class _BatchSizes:
    """One rank's batch size for each partition."""

    def __init__(self, batch_size: BatchSize, sources: Mapping[str, SourceMeta]) -> None:
        self._sizes: dict[PartitionName, int] = {}
        self._default = None
        if not isinstance(batch_size, Mapping):
            self._default = whole_number("batch_size", batch_size, 1)
            return
        for key, size in batch_size.items():
            name, bucket = key if isinstance(key, tuple) and len(key) == 2 else (key, None)
            _require_known([name], sources)
            buckets = [p.bucket for p in sources[name].partitions if p.bucket is not None]
            if bucket is not None and bucket not in buckets:
                raise unknown(f"bucket of {name!r}:", bucket, buckets)
            self._sizes[name, bucket] = whole_number(f"batch_size[{key!r}]", size, 1)

    def of(self, source: str, bucket: str | None) -> int:
        size = self._sizes.get((source, bucket), self._sizes.get((source, None), self._default))
        if size is None:
            key = repr(source) if bucket is None else f"{source!r} or {(source, bucket)!r}"
            raise ArgumentError(f"batch_size has no entry for {key}.")
        return size

    def steps(self, source: SourceMeta) -> list[Fraction]:
        """The length of each partition's pass, in one rank's steps."""
        return [Fraction(p.rows, self.of(source.name, p.bucket)) for p in source.partitions]


def _selected(sources: Mapping[str, SourceMeta], names: str | Iterable[str] | None) -> list[str]:
    if names is None:
        return list(sources)
    chosen = [names] if isinstance(names, str) or not isinstance(names, Iterable) else list(names)
    if not chosen:
        raise ArgumentError("select_sources is empty. Leave it out to draw from all sources.")
    _require_known(chosen, sources)
    return chosen


def _probabilities(
    given: Any, sources: Mapping[str, SourceMeta], selected: Sequence[str], explicit: bool
) -> dict[int, _Shares]:
    is_curriculum = isinstance(given, Mapping) and any(
        isinstance(v, Mapping) for v in given.values()
    )
    stages = {}
    for key, stage in given.items() if is_curriculum else [(0, given)]:
        # JSON has only text for keys.
        number = int(key) if isinstance(key, str) and key.isdecimal() else key
        start = whole_number("A curriculum's first step", number)
        name = f"probabilities[{key!r}]" if is_curriculum else "probabilities"
        stages[start] = _named_shares(name, stage, sources, selected)
    if 0 not in stages:
        raise ArgumentError(f"A curriculum must begin at step 0, not at {min(stages):,}.")
    for name in selected if explicit else ():
        if not any(name in stage for stage in stages.values()):
            raise ArgumentError(f"Source {name!r} is selected, but has no probability.")
    return stages


def _by_size(
    blend: Blend, sources: Mapping[str, SourceMeta], selected: Sequence[str], local: _BatchSizes
) -> _Shares:
    weights = {} if blend.weights is None else blend.weights
    factors = _named_shares("weights", weights, sources, selected)
    sizes = {
        name: factors.get(name, Fraction(1)) * sum(local.steps(sources[name]))
        for name in selected
        if factors.get(name) != 0
    }
    if blend.temperature is None or not any(sizes.values()):
        return sizes
    temperature = exact_share("temperature", blend.temperature)
    if not temperature:
        raise ArgumentError("temperature must be above 0.")
    largest = max(sizes.values())
    return {name: _root(size / largest, temperature) for name, size in sizes.items()}


def _root(ratio: Fraction, degree: Fraction) -> Fraction:
    """`ratio ** (1 / degree)` in decimal arithmetic, which unlike `pow` is the same everywhere."""
    if not ratio or degree == 1:
        return ratio
    context = decimal.Context(prec=30, rounding=decimal.ROUND_HALF_EVEN, Emin=-300, traps=[])
    logarithm = context.ln(context.divide(ratio.numerator, ratio.denominator))
    exponent = context.divide(context.multiply(logarithm, degree.denominator), degree.numerator)
    return Fraction(context.exp(exponent))


def _named_shares(
    argument: str, given: Any, sources: Mapping[str, SourceMeta], selected: Sequence[str]
) -> _Shares:
    if not isinstance(given, Mapping):
        raise ArgumentError(f"{argument} must map source names to numbers, not be {given!r}.")
    _require_known(given, sources)
    shares = {name: exact_share(f"{argument}[{name!r}]", value) for name, value in given.items()}
    for name in selected:
        if shares.get(name) and not sources[name].rows:
            raise ArgumentError(f"Source {name!r} is empty, but {argument} gives it {given[name]}.")
    return {name: shares[name] for name in selected if name in shares}


def _tracks(
    shares: _Shares,
    sources: Mapping[str, SourceMeta],
    local: _BatchSizes,
    num_replicas: int,
    lanes: int | None,
) -> list[Track]:
    partitions, parts = [], []
    for name, share in shares.items():
        steps = local.steps(sources[name])
        per_step = share / sum(steps)
        partitions += [(name, partition) for partition in sources[name].partitions]
        parts += [per_step * count for count in steps]
    tracks, total = [], sum(parts)
    for (name, meta), part, weight in zip(partitions, parts, integer_weights(parts), strict=True):
        batch, runs = local.of(name, meta.bucket) * num_replicas, meta.rows // meta.run_rows
        own = 1 if lanes is None else choose_lanes(lanes * part / total, batch, runs)
        stored = (meta.fingerprint, meta.rows, meta.run_rows)
        tracks.append(Track(name, meta.bucket, *stored, own, batch, weight))
    return tracks


def _require_known(names: Iterable[Any], sources: Mapping[str, SourceMeta]) -> None:
    for name in names:
        if not isinstance(name, str) or name not in sources:
            raise unknown("source", name, sources)
