"""Drawing from a multi-level index of SCEPTER's, which holds no counts."""

from collections import Counter
from collections.abc import Generator, Mapping
from dataclasses import asdict
from fractions import Fraction
from typing import Any

from mlindex.errors import ArgumentError, unknown, whole_number
from mlindex.index.records import Record
from mlindex.order.hashing import derive_key
from mlindex.order.phase import Rules
from mlindex.order.schedule import integer_weights
from mlindex.samplers.ranks import Ranks
from mlindex.samplers.records.layout import Layout
from mlindex.samplers.records.opening import Opened
from mlindex.samplers.records.shares import BatchSize, Blend, exact_share
from mlindex.scepter.lists import LineFormat, ScepterIndex
from mlindex.scepter.walker import Walker


class Walk:
    """One rank's steps through a multi-level index."""

    def __init__(
        self,
        index: ScepterIndex,
        lines: LineFormat,
        weights: list[int],
        ranks: Ranks,
        rules: Rules,
        batch_size: BatchSize,
        layout: Layout,
    ) -> None:
        self.index, self.size = index, whole_number("batch_size", batch_size, 1)
        trees = (f"{entry.key}:{entry.level}:{entry.items}" for entry in index.entries)
        self.name = f"{derive_key(*trees):016x}"
        self._walker = Walker(index, lines, weights)
        self._own_key = derive_key(int(rules.seed), "walk", ranks.rank)
        self._mix_key = derive_key(self._own_key if rules.mix == "rank" else int(rules.seed), "mix")
        self._prefixes = layout.prefixes or {}
        for name in self._prefixes:
            if name not in lines.fields:
                raise unknown("field", name, lines.fields)
        self._records: Counter[str] = Counter()

    def batches(self, step: int) -> Generator[list[Record], None, None]:
        while True:
            entry = self._walker.entry(derive_key(self._mix_key, step))
            records = self._walker.batch(entry, self.size, derive_key(self._own_key, step))
            for name, prefix in self._prefixes.items():
                for record in records:
                    record[name] = prefix + record[name]
            self._records[entry.source] += self.size
            step += 1
            yield records

    def stats(self) -> dict[str, Any]:
        records = dict(sorted(self._records.items()))
        return {"records": records, **asdict(self.index.location.traffic)}


def require_walkable(
    opened: Opened,
    batch_size: BatchSize,
    rules: Rules,
    blend: Blend,
    layout: Layout,
    others: Mapping[str, bool],
) -> None:
    shares = blend.probabilities.values() if isinstance(blend.probabilities, Mapping) else ()
    asked = {
        "endless=False": not rules.endless,
        "shuffle=False": not rules.shuffle,
        f"mix={rules.mix!r}": rules.mix not in ("batch", "rank"),
        "with_ids": layout.with_ids,
        "columns": layout.columns is not None,
        "temperature": blend.temperature is not None,
        "A curriculum": any(isinstance(share, Mapping) for share in shares),
        "A batch_size for each source": isinstance(batch_size, Mapping),
        **others,
    }
    for name in filter(asked.get, asked):
        raise ArgumentError(
            f"{name} is not possible with a multi-level index of SCEPTER's. Convert it, and open "
            f"INDEX instead: {opened.command}"
        )


def walk_weights(index: ScepterIndex, blend: Blend) -> list[int]:
    """Each entry's share of the steps. A source's keys divide its share by their totals."""
    totals: dict[str, Fraction] = {}
    for entry in index.entries:
        totals[entry.source] = totals.get(entry.source, Fraction()) + Fraction(entry.total)
    if len(blend.given) > 1:
        raise ArgumentError(f"Pass only one of {' and '.join(blend.given)}.")
    chosen = totals if blend.select_sources is None else blend.select_sources
    selected = [chosen] if isinstance(chosen, str) else list(chosen)
    argument = "weights" if blend.probabilities is None else "probabilities"
    given = getattr(blend, argument) or {}
    if not isinstance(given, Mapping):
        raise ArgumentError(f"{argument} must map source names to numbers, not be {given!r}.")
    for name in (*selected, *given):
        if name not in totals:
            raise unknown("source", name, totals)
    factors = {}
    for name in filter(totals.get, selected):
        share = exact_share(f"{argument}[{name!r}]", given.get(name, int(argument == "weights")))
        factors[name] = share if argument == "weights" else share / totals[name]
    shares = [factors.get(e.source, Fraction()) * Fraction(e.total) for e in index.entries]
    if not any(shares):
        raise ArgumentError("No source has both records and a share above 0.")
    return integer_weights(shares)
