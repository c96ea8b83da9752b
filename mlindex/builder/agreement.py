"""What the sources of one index must have alike, or records would leak from one into another."""

import itertools
import shlex
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import pyarrow as pa

from mlindex.builder.commit import Transaction
from mlindex.builder.ledger import Ledger
from mlindex.builder.plan import SourceBuild
from mlindex.builder.source import LastSource
from mlindex.errors import ArgumentError
from mlindex.stages.holdout import Holdout, HoldoutRule
from mlindex.stages.key_lists import Exclude
from mlindex.stages.options import Operand
from mlindex.stages.pipeline import Pipeline
from mlindex.stages.splits import Splits
from mlindex.storage import Pool
from mlindex.wording import option


class _Splitting(NamedTuple):
    """A source's fields and holdouts. It `is_new` if this build decides how it is split."""

    name: str
    fields: pa.Schema
    rules: Sequence[HoldoutRule]
    is_exempt: bool
    is_new: bool
    is_stored: bool = False


def check_holdouts(builds: Sequence[SourceBuild], transaction: Transaction) -> None:
    """Sources that have a holdout's key must have that holdout, unless they are exempt."""
    every = [_of_build(build) for build in builds]
    if not any(one.is_new for one in every):
        return
    every += _of_stored(builds, transaction)
    holders = {
        (rule.key, rule.shares, one.is_new): (one, rule) for one in every for rule in one.rules
    }
    for (key, shares, _), (holder, rule) in holders.items():
        for other in every:
            is_concerned = key and _has(other.fields, key) and (holder.is_new or other.is_new)
            agrees = any((own.key, own.shares) == (key, shares) for own in other.rules)
            if is_concerned and not (agrees or other.is_exempt):
                raise _leak(holder, rule, other, transaction)


def _of_build(build: SourceBuild) -> _Splitting:
    holdout = build.stages.get(Holdout) or Holdout()
    is_new = not build.appends and (not build.derives or holdout.rules != holdout.done)
    return _Splitting(build.name, build.fields, holdout.rules or (), holdout.shares == (), is_new)


def _of_stored(builds: Sequence[SourceBuild], transaction: Transaction) -> Iterator[_Splitting]:
    built = {name for build in builds for name in build.family}
    kept = transaction.base.all_sources if transaction.base else ()
    sources = [source for source in kept if source.name not in built and source.rows]
    with Pool(16) as pool:
        ledgers = list(pool.map(partial(Ledger.read_if_whole, transaction.folder), sources))
    for source, ledger in zip(sources, ledgers, strict=True):
        ledger = ledger or Ledger.blank(source)
        holdout = ledger.stages.get(Holdout) or Holdout()
        # A key that is no longer stored still decided its splits.
        lost = [one for one in ledger.schema if one.name not in source.schema.names]
        today = ledger.holdout_rules(source.schema)
        rules = [
            now if now.key else then for now, then in zip(today, holdout.rules or (), strict=True)
        ]
        fields = pa.schema([*source.schema, *lost])
        yield _Splitting(source.name, fields, rules, holdout.shares == (), False, is_stored=True)


def _leak(
    holder: _Splitting, rule: HoldoutRule, other: _Splitting, transaction: Transaction
) -> ArgumentError:
    how = "Flags before the first --source, and keywords of build_index, apply to every source."
    if other.is_stored:
        index = shlex.quote(str(transaction.folder))
        command = f"mlindex build {index} -o {index} --replace --select {shlex.quote(other.name)}"
        how = f"As it is stored, first run `{command}` with those flags."
    return ArgumentError(
        f"Source {holder.name!r} holds out by {rule.key}, which {other.name!r} also has, so keys "
        f"that one holds out could be trained on in the other. Give {other.name!r} {rule} too, or "
        f"if they share no keys, {option('holdout', 'none')}. {how}"
    )


def check_forgotten_splits(build: SourceBuild) -> None:
    """A source that is replaced must not train on what it held out, for want of a flag."""
    given, holdout = build.given.settings.stages, build.stages.get(Holdout) or Holdout()
    if build.derives or given.get(Splits) or holdout.shares is not None:
        return
    for _, ledger in itertools.islice(build.family.values(), 1):
        stages = ledger.stages if ledger else Pipeline()
        # A holdout's key may have been renamed or lost since, so the new fields do not tell.
        ways = list(map(str, (stages.get(Holdout) or Holdout()).rules or ()))
        field = (stages.get(Splits) or Splits()).field
        # A field called `split` is found without a flag.
        if field and field.field.lower() != "split" and _has(build.fields, field):
            ways.append(option("split_field", str(field)))
        for flags in ways:
            raise ArgumentError(
                f"Source {build.name!r} was split, but this build does not split it, so held-out "
                f"records would be trained on. Pass {flags} again, or {option('splits', False)} to "
                "train on all."
            )


def check_trailing_lists(builds: Sequence[SourceBuild]) -> None:
    """An --exclude at the end of a command applies to the last source, but may be meant for all."""
    for last in (build for build in builds if isinstance(build.given.source, LastSource)):
        for operand in _excluded_by(last.given.source.stages.get(Exclude)):
            for other in (one for one in builds if one.given.source is not last.given.source):
                own = _excluded_by(other.stages.get(Exclude))
                if _has(other.fields, operand) and operand not in own:
                    raise ArgumentError(
                        f"The --exclude after the last --source would clean {last.name!r} alone, "
                        f"but {other.name!r} has {operand} too. To clean all sources, put it "
                        f"before the first --source. To clean only {last.name!r}, put that source "
                        f"and its --exclude before {other.name!r}."
                    )


def _excluded_by(stage: Exclude | None) -> set[Operand]:
    return {one.operand for one in stage.items} if stage else set()


def _has(fields: pa.Schema, operand: Operand) -> bool:
    return operand.top_field(fields) in fields.names
