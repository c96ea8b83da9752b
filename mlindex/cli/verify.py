"""Read all of an index, check every hash, checksum and count, and name each bad file."""

import argparse
import sys

from tqdm import tqdm

from mlindex.cli import flags
from mlindex.maintenance.verify import verify_index
from mlindex.wording import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_index(parser)


def run(args: argparse.Namespace) -> int:
    with tqdm(desc="verifying", unit="B", unit_scale=True, disable=None, leave=False) as bar:
        found = verify_index(
            args.index, flags.storage_options(args), args.index_version, progress=bar.update
        )
    for problem in found.problems.values():
        print(printable(problem))
    if found.ok:
        print(
            f"Version {found.version} is whole: {found.records:,} records in {found.files:,} "
            f"files of {found.bytes:,} bytes."
        )
        return 0
    print(
        f"mlindex: error: {len(found.problems):,} of the {found.files:,} files of version "
        f"{found.version} are damaged or missing. Restore them from a copy, or build again "
        "with --overwrite.",
        file=sys.stderr,
    )
    return 1
