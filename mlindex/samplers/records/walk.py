"""Drawing from a multi-level index of SCEPTER's, which holds no counts."""

from collections import Counter
from collections.abc import Generator, Mapping
from dataclasses import asdict
from fractions import Fraction
from typing import Any

from mlindex.errors import ArgumentError, StateError, unknown, whole_number
from mlindex.order.hashing import derive_key
from mlindex.order.schedule import WINDOW, integer_weights
from mlindex.samplers.ranks import Ranks
from mlindex.samplers.records.arguments import RecordArguments
from mlindex.samplers.records.budget import Budget
from mlindex.samplers.records.shares import Blend, shares_by_stage
from mlindex.samplers.steps import Steps, require_same
from mlindex.scepter.lists import LineFormat, ScepterIndex
from mlindex.scepter.records import Finisher
from mlindex.scepter.walker import Walker

NOT_THIS_WALK = (
    "The state is for other data: a multi-level index of SCEPTER's shares states only with itself, "
    "and not with its conversion. Open the data that it was saved for, or start the data over."
)


class WalkSteps(Steps[list[Any]]):
    """One rank's steps through a multi-level index. `command` converts that to an `Index`."""

    kind = "index"
    yields = "record lists"

    def __init__(
        self,
        index: ScepterIndex,
        lines: LineFormat,
        given: RecordArguments,
        ranks: Ranks,
        finisher: Finisher,
        command: str,
    ) -> None:
        super().__init__(ranks)
        self.seed = whole_number("seed", given.seed, None)
        self._index, self._finisher, self._command = index, finisher, command
        self._size = whole_number("batch_size", given.batch_size, 1)
        trees = (f"{entry.key}:{entry.level}:{entry.items}" for entry in index.entries)
        self._name = f"{derive_key(*trees):016x}"
        self._weights = walk_weights(index, given.blend)
        self._walker = Walker(index, lines, self._weights)
        self._own_key = derive_key(self.seed, "walk", ranks.rank)
        self._mix_key = derive_key(self._own_key if given.rules.mix == "rank" else self.seed, "mix")
        self._prefixes = given.prefixes or {}
        for name in self._prefixes:
            if name not in lines.fields:
                raise unknown("field", name, lines.fields)
        for entry, weight in zip(index.entries, self._weights, strict=True):
            if weight:
                finisher.check(entry.source, entry.attributes)
        self._records: Counter[str] = Counter()

    def items(self, step: int, stop: int | None) -> Generator[list[Any], None, None]:
        while True:
            entry = self._walker.entry(derive_key(self._mix_key, step))
            records = self._walker.batch(entry, self._size, derive_key(self._own_key, step))
            for name, prefix in self._prefixes.items():
                for record in records:
                    record[name] = prefix + record[name]
            self._records[entry.source] += self._size
            step += 1
            yield self._finisher(records)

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
        return _impossible(what, self._command)


def require_walkable(given: RecordArguments, command: str) -> None:
    rules, blend = given.rules, given.blend
    shares = blend.probabilities.values() if isinstance(blend.probabilities, Mapping) else ()
    asked = {
        "endless=False": not rules.endless,
        "shuffle=False": not rules.shuffle,
        f"mix={rules.mix!r}": rules.mix not in ("batch", "rank"),
        "split": given.split is not None,
        "with_ids": given.with_ids,
        "with_seeds": given.with_seeds,
        "columns": given.columns is not None,
        "temperature": blend.temperature is not None,
        "share_by": blend.share_by is not None,
        "max_passes": blend.max_passes is not None,
        "min_bucket": blend.min_bucket is not None,
        "window": rules.window != WINDOW,
        "A Budget": isinstance(given.batch_size, Budget),
        "A curriculum": any(isinstance(share, Mapping) for share in shares),
        "A batch_size for each source": isinstance(given.batch_size, Mapping),
        f"record_format={given.record_format!r}": given.record_format not in ("dict", "scepter"),
        "Bucketing": given.bucket is not None,
    }
    for name in filter(asked.get, asked):
        raise ArgumentError(_impossible(name, command))


def _impossible(what: str, command: str) -> str:
    return (
        f"{what} is not possible with a multi-level index of SCEPTER's, which holds no counts. "
        f"Convert it, and open INDEX instead: {command}"
    )


def walk_weights(index: ScepterIndex, blend: Blend) -> list[int]:
    """Each entry's share of the steps. A source's keys divide its share by their totals."""
    totals: dict[str, Fraction] = {}
    for entry in index.entries:
        totals[entry.source] = totals.get(entry.source, Fraction()) + Fraction(entry.total)
    with_records = [name for name, total in totals.items() if total]
    shares = shares_by_stage(blend.checked(totals), with_records, totals.__getitem__)[0]
    factors = {name: share / totals[name] for name, share in shares.items()}
    return integer_weights([factors.get(e.source, 0) * Fraction(e.total) for e in index.entries])
