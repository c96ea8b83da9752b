"""What the sources of one index must have alike, or records would leak from one into another."""

import shlex
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import pyarrow as pa

from mlindex.builder.commit import Transaction
from mlindex.builder.ledger import Ledger, read_ledgers
from mlindex.builder.plan import SourceBuild
from mlindex.builder.source import LastSource
from mlindex.errors import ArgumentError
from mlindex.stages.holdout import Holdout, HoldoutRule
from mlindex.stages.key_lists import Exclude
from mlindex.wording import option


class _Splitting(NamedTuple):
    """A source's fields and holdouts. It `is_new` if this build decides how it is split."""

    name: str
    fields: pa.Schema
    holdout: Holdout
    is_new: bool
    is_stored: bool = False


def check_holdouts(builds: Sequence[SourceBuild], transaction: Transaction) -> None:
    """Sources that have a holdout's key must have that holdout, unless they are exempt."""
    every = []
    for build in builds:
        holdout = build.stages[Holdout]
        is_new = not build.history and (not build.derived or holdout.rules != holdout.done)
        every.append(_Splitting(build.name, build.fields, holdout, is_new))
    if not any(one.is_new for one in every):
        return
    built = {name for build in builds for name in build.family}
    kept = transaction.base.all_sources if transaction.base else ()
    sources = [source for source in kept if source.name not in built and source.rows]
    every += map(_stored_splitting, read_ledgers(transaction.folder, sources, needed=False))
    holders = {(r.key, r.shares, one.is_new): (one, r) for one in every for r in one.holdout.rules}
    for (key, shares, _), (holder, rule) in holders.items():
        for other in every:
            is_concerned = key and key.is_in(other.fields) and (holder.is_new or other.is_new)
            agrees = any((own.key, own.shares) == (key, shares) for own in other.holdout.rules)
            if is_concerned and not agrees and other.holdout.shares != ():
                raise _leak(holder, rule, other, transaction)


def _stored_splitting(ledger: Ledger) -> _Splitting:
    """A key that is no longer stored still decided the source's splits."""
    source, holdout = ledger.source, ledger.stages[Holdout]
    lost = [one for one in ledger.schema if one.name not in source.schema.names]
    rules = tuple(replace(rule, key=ledger.today(rule.key) or rule.key) for rule in holdout.rules)
    fields = pa.schema([*source.schema, *lost])
    return _Splitting(source.name, fields, replace(holdout, rules=rules), False, is_stored=True)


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


def check_trailing_lists(builds: Sequence[SourceBuild]) -> None:
    """An --exclude at the end of a command applies to the last source, but may be meant for all."""
    for last in (build for build in builds if isinstance(build.given.source, LastSource)):
        for operand in (one.operand for one in last.given.source.stages[Exclude].items):
            for other in (one for one in builds if one.given.source is not last.given.source):
                own = {one.operand for one in other.stages[Exclude].items}
                if operand.is_in(other.fields) and operand not in own:
                    raise ArgumentError(
                        f"The --exclude after the last --source would clean {last.name!r} alone, "
                        f"but {other.name!r} has {operand} too. To clean all sources, put it "
                        f"before the first --source. To clean only {last.name!r}, put that source "
                        f"and its --exclude before {other.name!r}."
                    )
