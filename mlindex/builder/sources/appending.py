"""What an append goes on from: the sources that a name has made, and the stages that it repeats."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from mlindex.builder.commit import Transaction
from mlindex.builder.ledger import Ledger, Update
from mlindex.builder.options import OPTIONS, Options, flags
from mlindex.builder.running import Work
from mlindex.builder.source import part_name
from mlindex.errors import ArgumentError
from mlindex.index.root import SourceMeta
from mlindex.storage import Pool, StorageOptions
from mlindex.wording import counted, option

_GIVEN_AGAIN = ("join", "transform")  # An index does not hold their files or their code.
_LISTS = ("include", "exclude")


class Existing(NamedTuple):
    source: SourceMeta
    ledger: Ledger | None


def family_of(name: str, transaction: Transaction) -> dict[str, Existing]:
    """The source `name`, and those that `source_by` made of it."""
    root = transaction.base
    read = Ledger.read if transaction.mode == "append" else Ledger.read_if_whole
    sources = [
        source
        for source in (root.all_sources if root else ())
        if source.name == name or (source.ledger and source.name.startswith(part_name(name, "")))
    ]
    with Pool(16) as pool:
        found = map(Existing, sources, pool.map(partial(read, transaction.folder), sources))
        return {
            one.source.name: one
            for one in found
            if one.source.name == name or (one.ledger and one.ledger.name == name)
        }


@dataclass(frozen=True)
class History:
    """The stages to repeat, with the joins and transforms that were given again in their places.

    `ledger` is that of any source of the family, as they differ only in updates and digests.
    """

    ledger: Ledger
    options: Options
    updates: Sequence[Update]

    @classmethod
    def of(cls, name: str, family: Sequence[Existing], given: Options) -> "History":
        ledgers = [one.ledger for one in family if one.ledger]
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
        every = [ledgers[0].options, *(update.options for update in updates.values())]
        _check_unchanged(every, given)
        for again in _GIVEN_AGAIN:
            every = list(_given_again(again, every, given.get(again, ())))
        return cls(ledgers[0], every[0], list(map(Update, updates, every[1:])))

    def check_lists(self, given: Options, storage: StorageOptions | None, work: Work) -> None:
        """Refuse a list of keys that is not among those that the source was made with."""
        every = [self.options, *(update.options for update in self.updates)]
        for flag in _LISTS:
            for listed in given.get(flag, ()):
                known = [
                    one.hashed
                    for old in every
                    for one in old.get(flag, ())
                    if one.field == listed.field
                ]
                if not any(
                    listed.stored(one.numerals, storage, work).digest == one.digest for one in known
                ):
                    raise ArgumentError(
                        f"It was not made with the keys of {option(flag)} {listed}, and an append "
                        "would apply them to its new records alone. Apply them to the old ones "
                        "with `mlindex update` first. Every later append then repeats that."
                    )


def updates_of(name: str, family: Mapping[str, Existing], history: History | None) -> list[Update]:
    """What the source `name` has been through. A new one gets what all of its family have."""
    members = [family[name]] if name in family else family.values()
    had = [{update.writer for update in one.ledger.updates} for one in members if one.ledger]
    updates = history.updates if history else ()
    return [update for update in updates if all(update.writer in writers for writers in had)]


def _check_unchanged(every: Sequence[Options], given: Options) -> None:
    """An append may repeat the build's options, or leave them out."""
    by_content = every[0].keys() & {"tokenize"}  # A tokenizer may have moved.
    for name in given.keys() - {*_GIVEN_AGAIN, *_LISTS, *by_content}:
        now, built = _shown(name, [given]), _shown(name, every[:1])
        if now not in (built, _shown(name, every)):
            raise ArgumentError(
                f"It was built with {_spelled(name, built)}, but this append has "
                f"{_spelled(name, now)}. Leave that out, add a new source, or build this one again "
                f"with {option('replace', True)}."
            )


def _shown(name: str, every: Sequence[Options]) -> list[str]:
    texts = [text for one in every if name in one for text in OPTIONS[name].show(one[name])]
    return sorted(texts) if name in ("where", "rename") else texts


def _spelled(name: str, values: Sequence[str]) -> str:
    return " and ".join(option(name, one) for one in values) or f"no {option(name)}"


def _given_again(name: str, every: Sequence[Options], given: Sequence[Any]) -> Iterator[Options]:
    """Each of `every`, with its share of the joins or transforms that were `given`."""
    old = tuple(one for options in every for one in options.get(name, ()))
    if len(old) != len(given) or (name == "join" and [j.on for j in old] != [j.on for j in given]):
        if not old:
            raise ArgumentError(
                f"It was built with no {option(name)}, but this append has one. Leave it out, or "
                "apply it to the old records with `mlindex update` first."
            )
        raise ArgumentError(
            f"It was made with {counted(len(old), name)}, which an append must be given again, in "
            f"that order: {' '.join(flags({name: old}))}. Other files or functions may stand in."
        )
    rest = iter(given)
    for options in every:
        yield (
            {**options, name: tuple(next(rest) for _ in options[name])}
            if name in options
            else options
        )
