"""Remove the files that no recent version of an index uses, and print their paths."""

import argparse
import math
import sys

from mlindex.cli import flags
from mlindex.maintenance.gc import KEEP_DAYS, gc_index
from mlindex.wording import counted, in_bytes, printable

USAGE = "INDEX [flags]"
EXAMPLES = {
    "See what would be removed": "mlindex gc index --dry-run",
    "Keep what the last 60 days' versions need": "mlindex gc index --keep-days 60",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = flags.group(parser)
    add("--dry-run", "only say what would be removed")
    help = (
        "keep the versions that were current, and the files that were written, in this time "
        f"(default: {KEEP_DAYS}); make it longer than any training job or build"
    )
    add("--keep-days DAYS", help, type=_days, default=KEEP_DAYS)
    flags.add_index(parser, versioned=False)


def run(args: argparse.Namespace) -> None:
    done = gc_index(
        args.index, flags.storage_options(args), keep_days=args.keep_days, dry_run=args.dry_run
    )
    for path in done.removed:
        print(printable(path))
    files, size = counted(len(done.removed), "file"), in_bytes(sum(done.removed.values()))
    first, last = done.versions[0], done.versions[-1]
    kept = f"version {last}" if first == last else f"versions {first} to {last}"
    verb = "Would remove" if args.dry_run else "Removed"
    print(f"{verb} {files} ({size}), keeping {kept}.", file=sys.stderr)


def _days(text: str) -> float:
    try:
        if 0 <= (days := float(text)) < math.inf:
            return days
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"expected a number of at least 0, not {text!r}")
