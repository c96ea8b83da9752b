"""What an append goes on from: the sources that a name has made, and the stages that it repeats."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from mlindex.builder.commit import Transaction
from mlindex.builder.ledger import Ledger
from mlindex.builder.replay import Update
from mlindex.builder.source import part_name
from mlindex.errors import ArgumentError
from mlindex.index.root import SourceMeta
from mlindex.stages.base import Context, ListStage, Stage
from mlindex.stages.key_lists import KeyFilter
from mlindex.stages.pipeline import STAGES, Pipeline
from mlindex.stages.shuffle import Shuffle
from mlindex.stages.unique import Unique
from mlindex.storage import Pool
from mlindex.wording import counted, listed, option


class Existing(NamedTuple):
    source: SourceMeta
    ledger: Ledger | None


def family_of(name: str, transaction: Transaction) -> dict[str, Existing]:
    """The source `name`, and those that `source_by` made of it."""
    root = transaction.base or transaction.replaced
    read = Ledger.read if transaction.mode == "append" else Ledger.read_if_whole
    sources = [
        source
        for source in (root.all_sources if root else ())
        if source.name == name or (source.ledger and source.name.startswith(part_name(name, "")))
    ]
    with Pool(16) as pool:
        found = map(Existing, sources, pool.map(partial(read, transaction.folder), sources))
        family = {
            one.source.name: one
            for one in found
            if one.source.name == name or (one.ledger and one.ledger.name == name)
        }
    apart = [source.name for source in sources if source.family == name]
    if apart and not family and transaction.mode == "append":
        raise ArgumentError(
            f"{option('source_by')} made it into {listed(apart)}, and deriving has made each a "
            "source of its own, so their records could come twice. Append to each by its name, or "
            "give the new source another name."
        )
    return family


@dataclass(frozen=True)
class History:
    """The `stages` and `updates` to repeat, with what the append was given in their places.

    `ledger` is that of any source of the `family`, as they differ only in updates and digests.
    """

    family: Mapping[str, Existing]
    ledger: Ledger
    stages: Pipeline
    updates: Mapping[str, Update]

    @classmethod
    def of(cls, name: str, family: Mapping[str, Existing], given: Pipeline) -> "History":
        ledgers = [one.ledger for one in family.values() if one.ledger]
        if len(ledgers) < len(family):
            raise ArgumentError(
                "It has no list of its inputs, so it cannot be appended to. Build it again from "
                f"all of them with {option('replace', True)}, or make the new ones a source."
            )
        for other in {ledger.name for ledger in ledgers} - {name}:
            raise ArgumentError(
                f"It is one of the sources that {option('source_by')} made of {other!r}. Append to "
                f"{other!r}, and each record goes to its own source."
            )
        updates = {update.writer: update for ledger in ledgers for update in ledger.updates}
        # The root has the choice, since that of one append may not have been kept.
        shuffle = ledgers[0].stages.get(Shuffle) or Shuffle()
        shuffle = replace(shuffle, choice=next(iter(family.values())).source.shuffle)
        every = [ledgers[0].stages.with_stages(shuffle), *(one.stages for one in updates.values())]
        for kind in STAGES:
            stored, own = [stages.get(kind) for stages in every], given.get(kind)
            if kind.given_again:
                _check_given_again(kind.name, stored, own)
            if own:
                every = list(map(Pipeline.with_stages, every, own.continuing(stored)))
        repeated = {
            w: replace(updates[w], stages=s) for w, s in zip(updates, every[1:], strict=True)
        }
        return cls(family, ledgers[0], every[0], repeated)

    def check_lists(self, given: Pipeline, context: Context) -> None:
        every = [
            self.stages,
            *(one.stages for one in (*self.ledger.removals, *self.updates.values())),
        ]
        for stage in given:
            if isinstance(stage, KeyFilter):
                stage.check_known((stages.get(type(stage)) for stages in every), context)

    def continued(self, entry: SourceMeta) -> SourceMeta:
        """`entry`, which tells how the new records were ordered, for the source as a whole."""
        first = next(iter(self.family.values())).source
        entry = replace(entry, family=first.family)
        old = self.family[entry.name].source if entry.name in self.family else None
        # A choice for one append neither overrules the build's, nor undoes an earlier shuffle.
        if first.shuffle is not None or (old and old.shuffled and not entry.shuffle):
            entry = replace(entry, shuffle=first.shuffle)
        if old is None:
            return entry
        shuffled = old.shuffled or (entry.shuffled and not old.is_large)
        return replace(
            entry, shuffled=shuffled, clumped=old.clumped
        )  # Running jobs have its lanes.

    def updates_of(self, name: str) -> list[Update]:
        """What the source `name` has been through. A new one gets what all of its family have."""
        members = [self.family[name]] if name in self.family else self.family.values()
        had = [{one.writer: one for one in ledger.updates} for _, ledger in members if ledger]
        found = []
        for writer, update in self.updates.items():
            if all(writer in own for own in had):
                # Each source has met its own keys, and a new one none.
                unique = had[0][writer].stages.get(Unique)
                unique = unique if name in self.family else unique and Unique(unique.operand)
                found.append(
                    replace(update, stages=update.stages.with_stages(unique)) if unique else update
                )
        return found


def _check_given_again(name: str, stored: Sequence[Stage | None], given: Stage | None) -> None:
    olds = [stage for stage in stored if isinstance(stage, ListStage)]
    outline = [part for stage in olds for part in stage.outline()]
    if outline == (given.outline() if isinstance(given, ListStage) else []):
        return
    if not olds:
        raise ArgumentError(
            f"It was built with no {option(name)}, but this append has one. Leave it out, or apply "
            "it to the old records with `mlindex update` first."
        )
    lines = " ".join(line for stage in olds for line in stage.lines())
    raise ArgumentError(
        f"It was made with {counted(len(outline), name)}, which an append must be given again, in "
        f"that order: {lines}. Other files or functions may stand in."
    )
