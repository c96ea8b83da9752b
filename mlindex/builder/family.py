"""What a build takes over from the sources that its name has made: an append, or a replacement."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeAlias

from mlindex.builder.commit import Transaction
from mlindex.builder.known_files import Moves
from mlindex.builder.ledger import Ledger, read_ledgers
from mlindex.builder.replay import Update
from mlindex.builder.source import part_name
from mlindex.errors import ArgumentError
from mlindex.index.root import SourceMeta
from mlindex.stages.base import Context, ListStage, Stage, as_json
from mlindex.stages.copy_media import CopyMedia
from mlindex.stages.holdout import Holdout
from mlindex.stages.key_lists import Exclude, KeyFilter
from mlindex.stages.pipeline import STAGES, Pipeline
from mlindex.stages.shuffle import Shuffle
from mlindex.stages.source_by import SourceBy
from mlindex.stages.splits import Splits
from mlindex.stages.unique import Unique
from mlindex.stages.where import Condition, Where
from mlindex.wording import counted, listed, option

Family: TypeAlias = Mapping[str, Ledger]  # By their sources' names.


def family_of(name: str, transaction: Transaction) -> Family:
    """The source `name`, and those that `source_by` made of it."""
    root, appends = transaction.base or transaction.replaced, transaction.mode == "append"
    sources = [
        source
        for source in (root.all_sources if root else ())
        if source.name == name or (source.ledger and source.name.startswith(part_name(name, "")))
    ]
    ledgers = read_ledgers(transaction.folder, sources, needed=appends)
    family = {one.source.name: one for one in ledgers if name in (one.source.name, one.name)}
    apart = [source.name for source in sources if source.family == name]
    if apart and not family and appends:
        raise ArgumentError(
            f"{option('source_by')} made it into {listed(apart)}, and deriving has made each a "
            "source of its own, so their records could come twice. Append to each by its name, or "
            "give the new source another name."
        )
    return family


class History:
    """The `stages` that an append repeats, with what it was `given` in their places.

    `ledger` is that of any source of the `family`, as they differ only in updates and digests.
    """

    def __init__(self, name: str, family: Family, given: Pipeline) -> None:
        self._family, self._given, self.ledger = family, given, next(iter(family.values()))
        for ledger in family.values():
            if ledger.is_blank:
                raise ArgumentError(
                    "It has no list of its inputs, so it cannot be appended to. Build it again "
                    f"from all of them with {option('replace', True)}, or make the new ones a "
                    "source."
                )
            if ledger.name != name:
                raise ArgumentError(
                    f"It is one of the sources that {option('source_by')} made of {ledger.name!r}. "
                    f"Append to {ledger.name!r}, and each record goes to its own source."
                )
        updates = {one.writer: one for ledger in family.values() for one in ledger.updates}.values()
        # The root has the choice, since that of one append may not have been kept.
        shuffle = replace(self.ledger.stages[Shuffle], choice=self.ledger.source.shuffle)
        every = [self.ledger.stages.with_stages(shuffle), *(one.stages for one in updates)]
        for kind in STAGES:
            stored, own = [stages.get(kind) for stages in every], given.get(kind)
            if kind.given_again:
                _check_given_again(kind.name, stored, own)
            if own:
                every = list(map(Pipeline.with_stages, every, own.continuing(stored)))
        self.stages, *later = every
        self._updates = [replace(one, stages=new) for one, new in zip(updates, later, strict=True)]

    def check_lists(self, context: Context) -> None:
        every = [self.stages, *(one.stages for one in (*self.ledger.removals, *self._updates))]
        for stage in self._given:
            if isinstance(stage, KeyFilter):
                stage.check_known((stages[type(stage)] for stages in every), context)

    def continued(self, entry: SourceMeta) -> SourceMeta:
        """`entry`, which tells of the new records, for the source as a whole."""
        first, ledger = self.ledger.source, self._family.get(entry.name)
        old, entry = ledger.source if ledger else None, replace(entry, family=first.family)
        # A choice for one append neither overrules the build's, nor undoes an earlier shuffle.
        if first.shuffle is not None or (old and old.shuffled and not entry.shuffle):
            entry = replace(entry, shuffle=first.shuffle)
        if old is None:
            return entry
        return replace(
            entry,
            partitions=old.partitions,
            recipe=old.recipe,
            shuffled=old.shuffled or (entry.shuffled and not old.is_large),
            clumped=old.clumped,  # Running jobs have its lanes.
        )

    def updates_of(self, name: str) -> Iterator[Update]:
        """What the source `name` has been through. A new one gets what all of its family have."""
        members = [self._family[name]] if name in self._family else self._family.values()
        had = [{one.writer: one for one in ledger.updates} for ledger in members]
        for update in self._updates:
            if all(update.writer in own for own in had):
                # Each source has met its own keys, and a new one none.
                unique = had[0][update.writer].stages.get(Unique)
                unique = unique if name in self._family else unique and Unique(unique.operand)
                yield replace(update, stages=update.stages.with_stages(unique))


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


def check_forgotten_splits(old: Pipeline, given: Pipeline, new: Pipeline) -> None:
    """A source that is replaced must not train on what it held out, for want of a flag.

    The field that it was split by may have been renamed or lost, so the new fields do not tell.
    """
    if new[Holdout].rules or given[Holdout].shares is not None or given[Splits].is_anew:
        return
    field = old[Splits].field
    if old[Holdout].rules:
        flags, by_names = str(old[Holdout].rules[0]), option("holdout", "none")
    # A field called `split` is found without a flag.
    elif field and field.field.lower() != "split" and not (new[Splits].choice or new[Splits].done):
        flags, by_names = option("split_field", str(field)), option("splits", True)
    else:
        return
    raise ArgumentError(
        "It was split, but this build does not split it, so held-out records would be trained on. "
        f"Pass {flags} again, or {option('splits', False)} to train on all. If the new paths name "
        f"the splits, pass {by_names}."
    )


def removals_of(
    family: Family, stages: Pipeline, moved: Moves, *, of_builds: bool
) -> Iterator[Update]:
    """The removals of the sources that `stages` make again, from files that have `moved` since.

    A list of the old build, or a threshold, gives way to one that `stages` have for the same field.
    A removal that only some of the sources had stays theirs, if they are made again.
    """
    limited = {one.operand for one in stages[Where].items}
    excluded = set() if moved else {one.operand for one in stages[Exclude].items}

    def stays(removal: Update, one: Any) -> bool:
        if not removal.writer:
            return of_builds and one.operand not in excluded
        is_threshold = isinstance(one, Condition) and one.operator[0] in "<>"
        return not (is_threshold and one.operand in limited)

    owners = defaultdict(list)
    for ledger in family.values():
        for removal in ledger.all_removals(as_built=True):
            owners[as_json(removal)].append((removal, ledger.part))
    divides_alike = all(one.stages.get(SourceBy) == stages.get(SourceBy) for one in family.values())
    for same in owners.values():
        removal = same[0][0]
        if not divides_alike:
            removal = replace(removal, sources=())
        elif len(same) < len(family):
            removal = replace(removal, sources=tuple(part for _, part in same))
        removal = removal.only(partial(stays, removal))
        if removal.stages:
            yield removal.after_moves(moved)


def check_copied_paths(family: Family, removals: Sequence[Update]) -> None:
    """Stop if an update removed records by the paths of copies, which a new build changes."""
    fields = {
        one.operand.field for removal in removals if removal.writer for one in removal.filters()
    }
    for ledger in family.values():
        if copied := ledger.stages.get(CopyMedia) or CopyMedia.of_recipe(ledger.source.recipe):
            copied.check_removals(fields)
