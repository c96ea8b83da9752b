"""`--holdout`: splits by the hash of a key, which take their records from `train` alone."""

import itertools
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from mlindex.engine.records import SPLIT, Records
from mlindex.engine.spills import MARKED
from mlindex.engine.steps import SetField
from mlindex.errors import ArgumentError
from mlindex.index.arrays import named, true_flags
from mlindex.index.root import TRAIN
from mlindex.stages.base import Context, Flag, Stage
from mlindex.stages.keys import text_unless_blank
from mlindex.stages.options import Operand, Pair, is_name, pairs
from mlindex.stages.splits import MAX_SPLITS, is_among, with_splits
from mlindex.wording import counted, option

_HELP = "hold out this fraction of train, such as val=0.01"
# A range path is known by its checksum, or else by its file's name and its bytes.
_RANGE_PATHS = (r"^.*#bytes=\d+--?\d+&(xxh3=[0-9a-f]{16}).*$", r"^.*/([^/]*#bytes=\d+--?\d+)$")


@dataclass(frozen=True)
class HoldoutRule:
    """The splits take up the hashes of `key` from 0 in their order, so one more moves no other.

    `key` is None once the source has lost that field. A `portable` rule leaves out the part of a
    path that a move would change.
    """

    key: Operand | None
    shares: tuple[Pair, ...]
    portable: bool = True

    def __str__(self) -> str:
        shares = dict[str, float]()
        for name, share in self.shares:
            shares[name] = round(shares.get(name, 0) + share, 12)
        return f"{option('holdout', shares)} and {option('holdout_key', str(self.key or 'FIELD'))}"

    def extended(self, shares: Iterable[Pair]) -> "HoldoutRule":
        """This rule, with what it takes for each of `shares` to be at least as large."""
        more = (
            Pair(name, round(share - sum(had for own, had in self.shares if own == name), 12))
            for name, share in shares
        )
        return replace(self, shares=(*self.shares, *(one for one in more if one.value > 0)))

    def saved(self) -> Any:
        return {"field": self.key, "shares": self.shares, "portable": self.portable}

    @classmethod
    def load(cls, saved: Mapping[str, Any]) -> "HoldoutRule":
        key, shares = saved["field"] and Operand.parse(saved["field"]), saved["shares"]
        return cls(key, tuple(map(Pair._make, shares)), saved.get("portable", False))


def _parse_shares(given: Any) -> tuple[Pair, ...]:
    if given in ("none", ["none"]):
        return ()
    if isinstance(given, list):  # One flag may have several, as in val=0.01,test=0.01.
        texts = (one if isinstance(one, str) else str(Pair(*one)) for one in given)
        given = [part.partition("=")[::2] for text in texts for part in text.split(",")]
        for name in (name for name, share in given if not share):
            raise ArgumentError(f"{option('holdout')} expected NAME=VALUE or none, not {name!r}.")
    shares = []
    for name, value in pairs("holdout", given):
        if not is_name(name) or name == TRAIN:
            raise ArgumentError(
                f"{option('holdout')} cannot name a split {name!r}. What is not held out is "
                f"{TRAIN!r}."
            )
        try:
            share = math.nan if isinstance(value, bool) else float(value)
        except (TypeError, ValueError):
            share = math.nan
        if not 0 < share < 1:
            raise ArgumentError(
                f"The share of {name!r} must be a fraction between 0 and 1, such as 0.01 for 1%, "
                f"not {value!r}."
            )
        shares.append(Pair(name, share))
    _check_total(shares)
    return tuple(shares)


def _check_total(shares: Sequence[Pair]) -> None:
    if math.fsum(share for _, share in shares) >= 1 or len(shares) >= MAX_SPLITS:
        raise ArgumentError(
            f"{option('holdout')} must leave a share for {TRAIN!r}, and make at most "
            f"{MAX_SPLITS} splits."
        )


@dataclass(frozen=True)
class Holdout(Stage):
    """`shares` are empty for `--holdout none`. `rules` has them, and those of an index before.

    The records have been through the rules in `done` already.
    """

    shares: tuple[Pair, ...] | None = None
    key: Operand | None = None
    rules: tuple[HoldoutRule, ...] = ()
    done: tuple[HoldoutRule, ...] = ()

    name = "holdout"
    flags = (
        Flag(name, "SPLIT=SHARE|none", _HELP, repeatable=True, parse=_parse_shares),
        Flag.of_field("holdout_key", "the field whose hash decides a record's split"),
    )

    def given(self) -> list[tuple[str, Any]]:
        return [("holdout", "none")] if self.shares == () else super().given()

    def saved(self) -> Any:
        return {"shares": self.shares, "key": self.key, "rules": self.rules}

    @classmethod
    def load(cls, saved: Any) -> Self:
        shares = None if saved["shares"] is None else tuple(map(Pair._make, saved["shares"]))
        key = saved["key"] and Operand.parse(saved["key"])
        return cls(shares, key, tuple(map(HoldoutRule.load, saved["rules"])))

    def routes_by(self) -> Iterable[Operand]:
        return [rule.key for rule in self.rules if rule.key]

    def following(self, earlier: Sequence[HoldoutRule]) -> "Holdout":
        """This stage with its `rules`, for records that have been through `earlier` ones."""
        holdout, key = option("holdout"), option("holdout_key")
        if self.shares and not self.key:
            raise ArgumentError(
                f"{holdout} needs {key}: the field whose equal values must stay in one split, such "
                "as an ID, a path or a speaker."
            )
        if self.key and self.shares is None:
            raise ArgumentError(f"{key} needs {option('holdout', {'val': 0.01})} or the like.")
        rules = list(earlier)
        if self.shares:
            # No training record has a hash that an earlier rule of the same key took.
            at = next((n for n, rule in enumerate(rules) if rule.key == self.key), len(rules))
            rule = (
                rules[at].extended(self.shares)
                if rules[at:]
                else HoldoutRule(self.key, self.shares)
            )
            _check_total(rule.shares)
            rules[at : at + 1] = [rule]
        return replace(self, rules=tuple(rules), done=tuple(earlier))

    def hashing_as(self, old: "Holdout") -> "Holdout":
        """So that a key keeps its split when a source of an earlier format is built again."""
        plain = {rule.key for rule in old.rules if not rule.portable}
        rules = (replace(rule, portable=rule.key not in plain) for rule in self.rules)
        return replace(self, rules=tuple(rules))

    def continuing(self, stored: Sequence[Self | None]) -> Sequence[Self | None]:
        if self.shares == () and not (stored[0] and stored[0].shares):
            return [replace(stored[0] or self, shares=()), *stored[1:]]
        return super().continuing(stored)

    def apply(self, records: Records, context: Context) -> Records:
        for rule in self.rules:
            context.holdouts.update(name for name, _ in rule.shares)
            if rule in self.done:
                continue
            if rule.key is None:
                raise ArgumentError(
                    "Its splits came from another index, and it does not have the field that they "
                    "were made by, so new records cannot be split alike. Append to that index, and "
                    "derive this again."
                )
            records, key = with_splits(records), rule.key.top_field(records.schema)
            records = records.mapped(_Draw(SPLIT, (key, SPLIT), rule, tuple(context.roots)))
            records = replace(records.mapped(_LacksKey(MARKED, (key,), rule.key)), holds_gil=True)
        return records

    def arrange(self, records: Records, context: Context) -> Records:
        if records.marked and self.rules:
            lacking, key = counted(records.marked, "record"), self.rules[-1].key
            context.warn(f"has {lacking} without {key}, which no holdout takes.")
        splits = {place.split for place in records.by_place()}
        for name, _ in self.shares or () if context.mode == "build" and splits else ():
            if name not in splits:
                context.warn(f"has no record in {name!r}: its keys are too few for that share.")
        return records


@dataclass(frozen=True)
class _Draw(SetField):
    rule: HoldoutRule
    roots: tuple[str, ...]

    def values(self, batch: pa.RecordBatch) -> pa.Array:
        assert self.rule.key is not None
        text = text_unless_blank(self.rule.key, batch)
        if self.rule.portable and pa.types.is_string(text.type):
            text = self._portable(text)
        keys = text.drop_null().cast(pa.binary()).to_pylist()
        hashes = np.fromiter(map(xxhash.xxh3_64_intdigest, keys), np.uint64, len(keys))
        ends = itertools.accumulate(int(share * 2.0**64) for _, share in self.rule.shares)
        edges = np.array([min(end, 2**64 - 1) for end in ends], np.uint64)
        codes = np.full(len(batch), len(edges))
        codes[true_flags(text.is_valid())] = np.searchsorted(edges, hashes, side="right")
        drawn = named(codes, [*(name for name, _ in self.rule.shares), TRAIN])
        return pc.if_else(is_among(batch[SPLIT], [TRAIN]), drawn, batch[SPLIT])

    def _portable(self, text: pa.Array) -> pa.Array:
        if pc.any(pc.match_substring(text, "#bytes=")).as_py():
            for pattern in _RANGE_PATHS:
                text = pc.replace_substring_regex(text, pattern, r"\1")
        if self.roots:
            roots = "|".join(map(re.escape, self.roots))
            text = pc.replace_substring_regex(text, f"^(?:{roots})/", "", max_replacements=1)
        return text


@dataclass(frozen=True)
class _LacksKey(SetField):
    key: Operand

    def values(self, batch: pa.RecordBatch) -> pa.Array:
        return text_unless_blank(self.key, batch).is_null()
