"""Write an index's records to a file, with no value changed."""

import argparse
import shlex
import sys
from typing import Any

from tqdm import tqdm

from mlindex.cli import UsageError, flags
from mlindex.index.index import Index
from mlindex.maintenance.export import ALL_SPLITS, FORMATS, export_index, exported_sources
from mlindex.wording import counted, printable

USAGE = "INDEX -o OUT [flags]"
EXAMPLES = {
    "Every source, as JSON Lines": "mlindex export index -o records.jsonl",
    "Two fields of one source, as Parquet": (
        "mlindex export index -o art.parquet --source art --columns path,caption"
    ),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-o", "--output", required=True, metavar="OUT", help="the path or URL to write"
    )
    parser.add_argument(
        "--format", choices=FORMATS, help="what to write (default: by the extension of OUT)"
    )
    parser.add_argument(
        "--source", action="append", metavar="NAME", help="export only this source; repeatable"
    )
    parser.add_argument("--columns", metavar="A,B", help="export only these fields or attributes")
    parser.add_argument(
        "--split",
        metavar="NAME",
        help=f"the split to export, or '{ALL_SPLITS}', which adds a column; needed with several",
    )
    parser.add_argument(
        "--escape-formulas",
        action=argparse.BooleanOptionalAction,
        help="in CSV, put ' before text such as =1+1, so that a spreadsheet does not run it "
        "(default: stop at such text)",
    )
    parser.add_argument("--overwrite", action="store_true", help="replace OUT if it exists")
    flags.add_index(parser)


def run(args: argparse.Namespace) -> None:
    if args.output == "-":
        raise UsageError("-o needs the name of a file; `mlindex sample` prints records")
    options = flags.storage_options(args)
    index = Index.open(args.index, options, args.index_version)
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
            storage_options=options,
            progress=bar.update,
        )
    notes = [f"Exported {counted(done.records, 'record')}."]
    if args.escape_formulas and done.formulas:
        notes.append(f"Put ' before {counted(done.formulas, 'cell')}, which a build would keep.")
    if done.build_options:
        words = shlex.join(word for item in done.build_options.items() for word in _flag(*item))
        notes.append(f"For `mlindex build` to read the same values, pass: {words}")
    print(printable("\n".join(notes)), file=sys.stderr)


def _flag(name: str, value: Any) -> list[str]:
    name = name.replace("_", "-")
    if isinstance(value, dict):
        value = ",".join(f"{key}={item}" for key, item in value.items())
    if isinstance(value, list | tuple):
        value = ",".join(value)
    if isinstance(value, bool):
        return [f"--{name}" if value else f"--no-{name}"]
    return [f"--{name}", value]
