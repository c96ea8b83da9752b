"""Write an index's records to a file, with no value changed."""

import argparse
import sys

from tqdm import tqdm

from mlindex.cli import RARE, UsageError, flags
from mlindex.maintenance.export import ALL_SPLITS, FORMATS, export_index, exported_sources
from mlindex.wording import counted, printable, spelled

USAGE = "INDEX -o OUT [flags]"
EXAMPLES = {
    "Every source, as JSON Lines": "mlindex export index -o records.jsonl",
    "Two fields of one source, as Parquet": (
        "mlindex export index -o art.parquet --source art --columns path,caption"
    ),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = flags.group(parser)
    add("-o/--output OUT", "the path or URL to write", required=True)
    add("--format", "what to write (default: by the extension of OUT)", choices=FORMATS)
    add("--overwrite", "replace OUT if it exists")

    add = flags.group(parser, "which records")
    add("--source NAME", "export only this source", repeatable=True)
    help = f"the split to export, or '{ALL_SPLITS}', which adds a column; needed with several"
    add("--split NAME", help)
    add("--columns A,B", "export only these fields or attributes")

    flags.group(parser, RARE)(
        "--[no-]escape-formulas",
        "in CSV, put ' before text such as =1+1, so that a spreadsheet does not run it "
        "(default: stop at such text)",
    )
    flags.add_index(parser)


def run(args: argparse.Namespace) -> None:
    if args.output == "-":
        raise UsageError("-o needs the name of a file; `mlindex sample` prints records")
    index = flags.open_index(args)
    total = sum(source.rows for source in exported_sources(index, args.source, args.split))
    with tqdm(total=total, unit=" records", unit_scale=True, disable=None, leave=False) as bar:
        done = export_index(
            index,
            args.output,
            format=args.format,
            sources=args.source,
            columns=None if args.columns is None else [n.strip() for n in args.columns.split(",")],
            split=args.split,
            escape_formulas=args.escape_formulas,
            overwrite=args.overwrite,
            storage_options=flags.storage_options(args),
            progress=bar.update,
        )
    notes = [f"Exported {counted(done.records, 'record')}."]
    if args.escape_formulas and done.formulas:
        notes.append(f"Put ' before {counted(done.formulas, 'cell')}, which a build would keep.")
    if done.build_options:
        words = spelled(**done.build_options)
        notes.append(f"For `mlindex build` to read the same values, pass: {words}")
    print(printable("\n".join(notes)), file=sys.stderr)
