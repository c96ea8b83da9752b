"""Remove or change an index's records, as a new version on which saved states still load.

Without any stage, it adds statistics to the sources that have none.
"""

import argparse

from mlindex.builder.update import update_index
from mlindex.cli import flags
from mlindex.cli.stage_flags import add_running_flags, add_update_flags, update_options

USAGE = "INDEX [flags]"
EXAMPLES = {
    "Remove the narrow pictures of one source": (
        "mlindex update index --source photos --where 'width>=512'"
    ),
    "Add a field": "mlindex update index --compute 'pixels=width*height'",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_index(parser, versioned=False)
    parser.add_argument(
        "--source", action="append", metavar="NAME", help="update only this source; repeatable"
    )
    parser.add_argument(
        "--split", action="append", metavar="NAME", help="update only this split; repeatable"
    )
    flags.add_allow_unmatched(parser, "succeed even if no record has a key of an --exclude")
    add_update_flags(parser)
    add_running_flags(parser)
    parser.add_argument(
        "-q", "--quiet", action="store_true", help="show no progress and no summary"
    )


def run(args: argparse.Namespace) -> None:
    update_index(
        args.index,
        args.source,
        split=[name for names in args.split or () for name in names.split(",")],
        allow_unmatched=args.allow_unmatched,
        workers=args.workers,
        engine=args.engine,
        ray_address=args.ray_address,
        storage_options=flags.storage_options(args),
        progress=not args.quiet,
        **update_options(args),
    )
