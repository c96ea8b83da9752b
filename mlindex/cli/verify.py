"""Read all of an index, check every hash, checksum and count, and name each bad file."""

import argparse
import sys

from tqdm import tqdm

from mlindex.cli import UsageError, flags
from mlindex.maintenance.media import verify_media
from mlindex.maintenance.verify import verify_index
from mlindex.wording import counted, printable

USAGE = "INDEX [flags]"
EXAMPLES = {
    "Check the index itself": "mlindex verify index",
    "Also check the files of 20 records": (
        "mlindex verify index --media --sample 20 --prefix path=sample_data/"
    ),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = flags.group(parser, "media")
    add("--media", "also check the files and archives that records name")
    add("--sample N", "check only N random records' media", type=flags.COUNT)
    add("--media-fields A,B", "the fields that hold paths (default: by their look)")
    flags.add_prefixes(add)
    flags.add_index(parser)


def run(args: argparse.Namespace) -> int:
    if not args.media and (args.sample or args.media_fields or args.prefix):
        raise UsageError("--sample, --media-fields and --prefix need --media")
    return _check_index(args) or (_check_media(args) if args.media else 0)


def _check_media(args: argparse.Namespace) -> int:
    with tqdm(desc="media", unit=" records", unit_scale=True, disable=None, leave=False) as bar:
        found = verify_media(
            flags.open_index(args),
            flags.storage_options(args),
            fields=args.media_fields,
            prefixes=dict(args.prefix),
            sample=args.sample,
            progress=bar.update,
        )
    for problem in found.problems.values():
        print(printable(problem))
    checked = f"{counted(found.files, 'path')} of {counted(found.records, 'record')}"
    if found.ok:
        print(f"The media is as it was indexed: {checked}.")
        return 0
    print(
        f"mlindex: error: {counted(len(found.problems), 'media file')} missing or changed, "
        f"among {checked}. Restore them, or build again. Relative paths may need --prefix.",
        file=sys.stderr,
    )
    return 1


def _check_index(args: argparse.Namespace) -> int:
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
