"""The options that shape a source's records, each declared once.

The flags, the keywords of `Source`, the summary, the recipe and what an append repeats all follow
from `OPTIONS`. It is in the order in which the stages run.
"""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

from mlindex.builder.values import Pair, field_name, pairs, quoted, texts
from mlindex.errors import ArgumentError
from mlindex.stages.buckets import parse_bucketing, stored_bucketing
from mlindex.stages.filters import NoneOf
from mlindex.stages.joins import Join, parse_on
from mlindex.stages.key_lists import KeyList, parse_key_lists
from mlindex.stages.operands import Operand
from mlindex.stages.packing import Packing
from mlindex.stages.splits import parse_holdout
from mlindex.stages.tables import SideInput, reading_flags, reading_options
from mlindex.stages.tokenizing import Tokenizing
from mlindex.stages.transforms import Transform
from mlindex.stages.where import Condition
from mlindex.wording import option

# Each given option's checked value. What can be given several times is a tuple.
Options: TypeAlias = Mapping[str, Any]


def _each(value: Any) -> list[str]:
    return list(map(str, value)) if isinstance(value, tuple) else [str(value)]


@dataclass(frozen=True)
class Option:
    """`parse` checks what the user gave. A flag whose `metavar` is NAME=VALUE gives it pairs.

    A source's own value replaces the shared one, unless the option `adds_up`. `show` gives the
    value of each flag, `save` the JSON for a ledger, and `load` (by default `parse`) reads that.
    """

    name: str
    metavar: str
    help: str
    parse: Callable[[Any], Any]
    repeatable: bool = False
    adds_up: bool = False
    show: Callable[[Any], list[str]] = _each
    save: Callable[[Any], Any] = str
    load: Callable[[Any], Any] | None = None

    @property
    def flag(self) -> str:
        return f"--{self.name.replace('_', '-')}"


def _renames(given: Any) -> tuple[Pair, ...]:
    return tuple(Pair(old, field_name("rename", new)) for old, new in pairs("rename", given))


def _joins(given: Sequence[tuple[Any, Any]]) -> tuple[Join, ...]:
    joins = []
    for inputs, on in given:
        table = SideInput.of("join", inputs, ("rename", "columns"))
        own = parse_options(table.options)
        rest = (own.get("rename", ()), own.get("columns"))
        how = " ".join([*reading_flags(reading_options(table.options)), *flags(own)])
        joins.append(Join(*parse_on(on), str(table), how, table, *rest))
    return tuple(joins)


def _expressions(given: Any) -> tuple[Pair, ...]:
    found = pairs("compute", given, distinct=False)
    for name, sql in found:
        field_name("compute", name)
        if not isinstance(sql, str) or not sql.strip():
            raise ArgumentError(f"{option('compute')} needs SQL as text for {name!r}, not {sql!r}.")
    return found


def _transforms(given: Any) -> tuple[Transform, ...]:
    return tuple(map(Transform.parse, given if isinstance(given, list | tuple) else [given]))


def _conditions(given: Any) -> tuple[Condition, ...]:
    conditions = tuple(dict.fromkeys(map(Condition.parse, texts("where", given))))
    for one in conditions:
        value, *others = one.values
        is_file = os.path.isfile(value[1:]) or re.search(r"\.(txt|[ct]sv|jsonl?|parquet)$", value)
        if one.operator.endswith("in") and value.startswith("@") and is_file and not others:
            flag = "include" if one.operator == "in" else "exclude"
            raise ArgumentError(
                f"The condition `{one}` does not read a file. Use "
                f"{option(flag, {str(one.operand): value[1:]})}, or quote the value if it is text."
            )
    return conditions


def _field(name: str, given: Any) -> Operand:
    if not isinstance(given, str) or not given.strip():
        raise ArgumentError(f"{option(name)} must name a field, not {given!r}.")
    return Operand.parse(given)


def _columns(given: Any) -> tuple[str, ...]:
    split = [name.strip() for name in given.split(",")] if isinstance(given, str) else given
    names = texts("columns", split)
    if not names or len(set(names)) < len(names):
        raise ArgumentError(f"columns must name one or more fields, each once, not {given!r}.")
    return tuple(names)


def _key_lists(name: str, help: str) -> Option:
    return Option(
        name,
        "FIELD=FILE",
        help,
        partial(parse_key_lists, name),
        repeatable=True,
        adds_up=True,
        save=lambda lists: [one.saved() for one in lists],
        load=lambda saved: tuple(map(KeyList.load, saved)),
    )


def _of_a_field(name: str, help: str) -> Option:
    return Option(name, "FIELD", help, partial(_field, name))


_MANY: dict[str, Any] = {"repeatable": True, "adds_up": True}
_ALL = (
    Option("rename", "OLD=NEW", "give a field another name", _renames, **_MANY, save=list),
    Option(
        "join",
        "FILE",
        "add or replace fields from any input; flags from here to --on say how to read it",
        _joins,
        **_MANY,
        save=lambda joins: [[join.on, join.label, join.flags] for join in joins],
        load=lambda saved: tuple(Join(*parse_on(on), *rest) for on, *rest in saved),
    ),
    Option("compute", "NAME=SQL", "set a field by DuckDB's SQL", _expressions, **_MANY, save=list),
    Option(
        "transform",
        "MODULE:FUNCTION",
        "change the records with a function of a pyarrow.RecordBatch",
        _transforms,
        **_MANY,
        save=_each,
        load=lambda saved: tuple(map(Transform, saved)),
    ),
    Option(
        "where",
        "'FIELD OP VALUE'",
        "keep the records that meet it",
        _conditions,
        **_MANY,
        save=lambda all_: [one.saved() if isinstance(one, NoneOf) else str(one) for one in all_],
        load=lambda saved: tuple(
            Condition.parse(one) if isinstance(one, str) else NoneOf.load(one) for one in saved
        ),
    ),
    _key_lists("include", "keep the records whose value is in this list or manifest"),
    _key_lists("exclude", "drop the records whose value is in this list or manifest"),
    Option(
        "holdout",
        "SPLIT=SHARE",
        "hold out this fraction, such as val=0.01",
        parse_holdout,
        repeatable=True,
        save=list,
    ),
    _of_a_field("holdout_key", "the field whose hash decides a record's split"),
    _of_a_field("split_field", "the field that names each record's split"),
    _of_a_field("source_by", "make a source for each value of this field"),
    Option(
        "tokenize",
        "FIELD=TOKENIZER",
        "replace text by input_ids; a name such as gpt2, or a file, then optionally ,eos=TOKEN",
        Tokenizing.parse,
        save=Tokenizing.saved,
        load=lambda saved: Tokenizing(*saved),
    ),
    Option(
        "pack",
        "FIELD:LENGTH",
        "join lists of tokens into records of this length; then optionally ,whole and ,pad=N",
        Packing.parse,
        save=Packing.saved,
        load=Packing.load,
    ),
    Option(
        "bucket",
        "SPEC",
        "aspect, aspect:SIDE, FIELD (by value), FIELD:auto or FIELD:2,5,10",
        parse_bucketing,
        repeatable=True,
        show=lambda bucketing: list(map(str, bucketing.parts)),
        load=stored_bucketing,
    ),
    Option(
        "columns",
        "A,B",
        "keep only these fields",
        _columns,
        show=lambda names: [",".join(names)],
        save=list,
    ),
)
OPTIONS: Mapping[str, Option] = {one.name: one for one in _ALL}
UPDATE_OPTIONS = (
    "rename",
    "join",
    "compute",
    "transform",
    "where",
    "include",
    "exclude",
    "columns",
)


def parse_options(given: Mapping[str, Any]) -> Options:
    """Check those of `given` that are in `OPTIONS`. `on` belongs to `join`."""
    given = dict(given)
    if "join" in given or "on" in given:
        given["join"] = _paired(given.get("join"), given.get("on"))
    parsed = {name: one.parse(given[name]) for name, one in OPTIONS.items() if name in given}
    return {name: value for name, value in parsed.items() if value != ()}


def _paired(join: Any, on: Any) -> list[tuple[Any, Any]]:
    if join is None or on is None:
        raise ArgumentError(f"{option('join')} and {option('on')} must be given together.")
    if not isinstance(on, list | tuple):
        return [(join, on)]
    if len(on) == 1 and not isinstance(join, list | tuple):
        return [(join, on[0])]
    if not isinstance(join, list | tuple) or len(join) != len(on):
        raise ArgumentError(f"Each {option('join')} takes exactly one field in {option('on')}.")
    return list(zip(join, on, strict=True))


def merged(shared: Options, own: Options) -> Options:
    """The options of a source that has `own` ones, beside those of the whole build."""
    if "holdout" in own and "split_field" not in own:
        shared = {name: value for name, value in shared.items() if name != "split_field"}
    if "split_field" in own:
        shared = {name: value for name, value in shared.items() if not name.startswith("holdout")}
    both = {name: own.get(name, shared.get(name)) for name in OPTIONS if name in {*own, *shared}}
    for name in shared.keys() & own.keys():
        if OPTIONS[name].adds_up:
            both[name] = (*(one for one in shared[name] if one not in own[name]), *own[name])
    if "rename" in both:
        both["rename"] = tuple(map(Pair._make, dict(both["rename"]).items()))
    return both


def flags(options: Options) -> list[str]:
    """Each stage as it is written on a command line."""
    lines = []
    for name, value in ((name, options[name]) for name in OPTIONS if name in options):
        if name == "join":
            for one in value:
                parts = ["--join", quoted(one.label), one.flags, "--on", quoted(one.on)]
                lines.append(" ".join(filter(None, parts)))
        else:
            lines += [f"{OPTIONS[name].flag} {quoted(one)}" for one in OPTIONS[name].show(value)]
    return lines


def saved(options: Options) -> dict[str, Any]:
    return {name: OPTIONS[name].save(value) for name, value in options.items()}


def loaded(stored: Mapping[str, Any]) -> Options:
    for name in stored.keys() - OPTIONS.keys():
        raise ArgumentError(f"It was made with the stage {name!r}, which needs a newer mlindex.")
    return {
        name: (one.load or one.parse)(stored[name])
        for name, one in OPTIONS.items()
        if name in stored
    }
