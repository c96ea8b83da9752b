"""Drawing from a multi-level index of SCEPTER's, which holds no counts."""

from collections import Counter, defaultdict
from collections.abc import Generator, Iterator, Mapping
from dataclasses import asdict
from fractions import Fraction
from typing import Any

from mlindex.errors import ArgumentError, StateError, unknown, warn, whole_number
from mlindex.order.hashing import derive_key
from mlindex.order.quotas import integer_weights
from mlindex.samplers.opening import Opened
from mlindex.samplers.ranks import Ranks
from mlindex.samplers.records.arguments import RecordArguments
from mlindex.samplers.records.budget import Budget
from mlindex.samplers.records.layout import RecordLayout
from mlindex.samplers.records.shares import Blend
from mlindex.samplers.records.state import NOT_THIS_WALK
from mlindex.samplers.steps import Steps, require_same
from mlindex.scepter.lists import ScepterIndex, Walker


class WalkSteps(Steps[list[Any]]):
    """One rank's steps through a multi-level index."""

    kind = "index"
    yields = "record lists"

    def __init__(
        self, opened: Opened, given: RecordArguments, ranks: Ranks, layout: RecordLayout
    ) -> None:
        super().__init__(ranks)
        index, lines, _, self._command = opened
        for name in _impossible_options(given):
            raise ArgumentError(self.cannot(name))
        assert isinstance(index, ScepterIndex)
        assert lines is not None
        self.seed, self._index, self._layout = int(given.seed), index, layout
        self._size = whole_number("batch_size", given.batch_size, 1)
        trees = (f"{entry.key}:{entry.level}:{entry.items}" for entry in index.entries)
        self._name = f"{derive_key(*trees):016x}"
        self._weights = _weights(index, given.blend)
        self._walker = Walker(index, lines, self._weights)
        self._own_key = derive_key(self.seed, "walk", ranks.rank)
        self._mix_key = derive_key(self._own_key if given.mix == "rank" else self.seed, "mix")
        self._prefixes = given.prefixes or {}
        for name in self._prefixes:
            if name not in lines.fields:
                raise unknown("field", name, lines.fields)
        for entry, weight in zip(index.entries, self._weights, strict=True):
            if weight and layout.finisher:
                layout.finisher.check(entry.source, entry.attributes)
        self._records: Counter[str] = Counter()
        warn(
            f"{index.location} holds no counts, so it is drawn with replacement, as in SCEPTER: "
            "there are no epochs, ranks overlap, records of short lists come more often, shares "
            "are not exact, and reads are neither checked nor made ahead. To convert it, run: "
            f"{self._command}"
        )

    def items(self, step: int, stop: int | None) -> Generator[list[Any], None, None]:
        return self._layout.finished(self._batches(step))

    def _batches(self, step: int) -> Generator[list[Any], None, None]:
        while True:
            entry = self._walker.entry(derive_key(self._mix_key, step))
            records = self._walker.batch(entry, self._size, derive_key(self._own_key, step))
            for name, prefix in self._prefixes.items():
                for record in records:
                    record[name] = prefix + record[name]
            self._records[entry.source] += self._size
            step += 1
            yield records

    def state(self, step: int) -> dict[str, Any]:
        return {"seed": self.seed, "walk": self._name}

    def restore(self, state: Mapping[str, Any], step: int) -> None:
        if state.get("walk") != self._name:
            raise StateError(NOT_THIS_WALK)
        require_same(state, seed=self.seed)

    @property
    def largest_step(self) -> int:
        return self._size * self.ranks.num_replicas

    def stats(self) -> dict[str, Any]:
        records = dict(sorted(self._records.items()))
        return {"records": records, **asdict(self._index.location.traffic)}

    def shares_at(self, step: int) -> Mapping[str, int]:
        weights = Counter[str]()
        for entry, weight in zip(self._index.entries, self._weights, strict=True):
            weights[entry.source] += weight
        return weights

    def cannot(self, what: str) -> str:
        return (
            f"{what} is not possible with a multi-level index of SCEPTER's, which holds no counts. "
            f"Convert it, and open INDEX instead: {self._command}"
        )


def _impossible_options(given: RecordArguments) -> Iterator[str]:
    blend = given.blend
    shares = blend.probabilities.values() if isinstance(blend.probabilities, Mapping) else ()
    asked = {
        "endless=False": given.endless not in (None, True),
        "shuffle=False": not given.shuffle,
        "mix='record'": given.mix == "record",
        "padding": given.padding is not None,
        "split": given.split is not None,
        "seq_len": given.seq_len is not None,
        "with_ids": given.with_ids,
        "with_seeds": given.with_seeds,
        "columns": given.columns is not None,
        "temperature": blend.temperature is not None,
        "share_by": blend.share_by is not None,
        "max_passes": blend.max_passes is not None,
        "min_bucket": given.min_bucket is not None,
        "window": given.window is not None,
        "A Budget": isinstance(given.batch_size, Budget),
        "A curriculum": any(isinstance(share, Mapping) for share in shares),
        "A batch_size for each source": isinstance(given.batch_size, Mapping),
        f"record_format={given.record_format!r}": given.in_columns,
        "Bucketing": given.bucket is not None,
    }
    return filter(asked.get, asked)


def _weights(index: ScepterIndex, blend: Blend) -> list[int]:
    """Each entry's share of the steps. A source's keys divide its share by their totals."""
    totals = defaultdict[str, Fraction](Fraction)
    for entry in index.entries:
        totals[entry.source] += Fraction(entry.total)
    checked = blend.checked(list(totals))
    drawn = checked.drawn(0, (name for name, total in totals.items() if total))
    shares = checked.shares(0, {name: totals[name] for name in drawn})
    factors = {name: share / totals[name] for name, share in shares.items()}
    return integer_weights([factors.get(e.source, 0) * Fraction(e.total) for e in index.entries])
