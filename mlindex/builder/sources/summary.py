"""How a source was made, in words: for the root's recipe, and for the summary of a build."""

from collections import Counter
from collections.abc import Sequence

import pyarrow as pa

from mlindex.builder.options import Options, flags
from mlindex.builder.partitions import Partition
from mlindex.builder.sources.deriving import Derived
from mlindex.builder.sources.expanding import Given
from mlindex.builder.values import quoted
from mlindex.stages.tables import described, reading_flags
from mlindex.wording import counted

_MOST_LISTED = 12


def recipe(given: Given, options: Options) -> list[str]:
    """The build as the parts of a command line."""
    lines = [f"build {described(given.source.inputs)}"]
    lines += [f"--select {quoted(name)}" for name in given.settings.select]
    if not isinstance(given.inputs, Derived):
        lines += reading_flags(given.settings.reading)
    seed = given.settings.seed
    return [*lines, *flags(options), *([] if seed is None else [f"--shuffle --seed {seed}"])]


def update_recipe(options: Options) -> list[str]:
    return [" ".join(["update", *flags(options)])]


def fields_line(schema: pa.Schema, partitions: Sequence[Partition]) -> str:
    """The fields with their types, and how many of the records just written lack each."""

    def shown(field: pa.Field) -> str:
        measured = (partition.new_statistics.get(field.name) for partition in partitions)
        nulls = sum(one.nulls for one in measured if one)
        return f"{field.name} ({field.type}{f', {nulls:,} null' if nulls else ''})"

    return "fields: " + ", ".join(map(shown, schema))


def counts_line(noun: str, counts: Counter[str]) -> str:
    listed = [f"{name} {rows:,}" for name, rows in counts.items()]
    more = [f"and {len(listed) - _MOST_LISTED:,} more"] * (len(listed) > _MOST_LISTED)
    return f"{counted(len(counts), noun)}: {', '.join([*listed[:_MOST_LISTED], *more])}"
