"""Remove or change an index's records, as a new version on which saved states still load.

Without any stage, it adds statistics to the sources that have none.
"""

import argparse

from mlindex.builder.update import update_index
from mlindex.cli import RARE, UsageError, flags, stage_flags
from mlindex.errors import ArgumentError
from mlindex.stages.pipeline import UPDATE_FLAGS, Pipeline

USAGE = "INDEX [flags]"
EXAMPLES = {
    "Remove the narrow pictures of one source": (
        "mlindex update index --source photos --where 'width>=512'"
    ),
    "Add a field": "mlindex update index --compute 'pixels=width*height'",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = flags.group(parser)
    add("--source NAME", "update only this source", repeatable=True)
    add("--split NAME", "update only this split", repeatable=True)
    scope = "They apply to every split, or to each --split."
    stage_flags.add_stage_flags(parser, UPDATE_FLAGS.values(), scope)
    scope = "These go between --join and --on, and say how to read its file."
    stage_flags.add_reading_flags(parser, scope)
    stage_flags.add_running_flags(parser)

    add = flags.group(parser, RARE)
    add(
        "--allow-unmatched",
        "succeed even if no record has a key of an --exclude, or --where drops records that "
        "--join gave no value",
    )
    flags.add_index(parser, versioned=False)


def run(args: argparse.Namespace) -> None:
    try:
        options = stage_flags.options_of(args.scoped)
        for name in options.keys() - UPDATE_FLAGS.keys():
            raise UsageError(f"{stage_flags.flag_of(name)} must come between --join and --on")
        Pipeline.parse(options)
    except ArgumentError as error:
        raise UsageError(str(error)) from None
    update_index(
        args.index,
        args.source,
        split=[name for names in args.split or () for name in names.split(",")],
        allow_unmatched=args.allow_unmatched,
        storage_options=flags.storage_options(args),
        **stage_flags.running_options(args),
        **options,
    )
