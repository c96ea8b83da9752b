"""Surveying and reading blocks of delimited text."""

from codecs import BOM_UTF8
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from mlindex.errors import ManifestError
from mlindex.index.arrays import strings
from mlindex.inputs.base.dialect import (
    Dialect,
    TextLayout,
    TextRow,
    quotes_may_be_text,
    quoting_in_doubt,
    quoting_wins,
)
from mlindex.inputs.base.manifest import Evidence, Manifest, ScanSetting, Types
from mlindex.inputs.base.rejects import Fault
from mlindex.inputs.base.text import is_utf8, undecodable
from mlindex.inputs.detect.head import Head
from mlindex.inputs.detect.table import detect_table
from mlindex.inputs.formats.csv_grid import Grid, find_grid
from mlindex.inputs.formats.lines import BlockSurvey, LineFile, LineParser
from mlindex.inputs.types import cells
from mlindex.inputs.types.cells import CellSorts, Seen
from mlindex.inputs.types.plain import renaming
from mlindex.wording import counted, option, spelled

_FLOAT = pa.float64()
_TOTALS = frozenset((b"Total", b"TOTAL", b"Totals"))
_DELIMITER_NAMES = {"\t": "tabs", " ": "spaces", ",": "commas", ";": "semicolons"}


def survey_csv(head: Head, setting: ScanSetting) -> Manifest | LineFile:
    if head.is_blank:
        return Manifest(head.name, "empty")
    layout, warnings, doubt = detect_table(head, setting.expected)
    if doubt:
        raise ManifestError(f"{head.name}: {doubt}.")
    types = {k: kind for k, kind in (head.options.types or {}).items() if k in layout.names}
    parser = Delimited(layout, types, head.text.encoding)
    holds_gil = layout.dialect.padded or layout.ragged
    return LineFile(
        head.text,
        parser,
        layout.start,
        holds_gil,
        layout.names,
        layout.line - 1,
        tuple(warnings),
    )


@dataclass(frozen=True)
class Delimited(LineParser):
    """A parser of delimited text. `types` are those that the user set for its fields.

    `thousands` has each field's mark of thousands, once the whole file has shown it.
    """

    layout: TextLayout
    types: Mapping[str, str]
    encoding: str = "utf-8"
    thousands: Mapping[str, str] = field(default_factory=dict)

    @property
    def dialect(self) -> Dialect:
        return self.layout.dialect

    @property
    def names(self) -> tuple[str, ...]:
        return self.layout.names

    def survey(self, data: bytes, limit: int, final: bool, columns: Evidence) -> BlockSurvey:
        all_ours = data.rfind(b"\n", 0, -1) + 1 < limit
        if grid := self.grid(data) if all_ours else None:
            block, column = BlockSurvey(grid.size, grid.tally, grid.clean), grid.column
        else:
            block, parsed = self.parse(data, limit, final)
            column = parsed.__getitem__
        for index, (name, known) in enumerate(columns.items()):
            if not self._is_open(name, known):
                continue
            if grid and grid.surely_ints(index):
                columns[name] |= CellSorts(Seen.INT)
            else:
                columns[name] = cells.classify(column(index), known)
        return block

    def is_sure(self, tally: Counter[str]) -> bool:
        is_doubted = tally["against"] or tally["doubtful"]
        return self.layout.settled or (self.dialect.quoting and not is_doubted)

    def rival(self, tally: Counter[str]) -> "Delimited | None":
        """It reads quotes the other way."""
        dialect = self.dialect
        in_doubt = quoting_in_doubt(dialect, tally) if dialect.quoting else tally["bad"]
        if self.layout.settled or not in_doubt:
            return None
        other = replace(dialect, quoting=not dialect.quoting)
        return replace(self, layout=replace(self.layout, dialect=other))

    def wins(self, name: str, tally: Counter[str], rivals: Counter[str]) -> bool:
        quoted, plain = (tally, rivals) if self.dialect.quoting else (rivals, tally)
        if (verdict := quoting_wins(self.dialect, quoted, plain)) is not None:
            return verdict == self.dialect.quoting
        # Rows that do need their quotes have too many fields without them.
        fitted = {"ragged": True} if plain["bad"] and not self.layout.ragged else {}
        rows = plain["rows"] + (plain["bad"] if fitted else 0)
        raise ManifestError(
            f"{name}: a quote opens on one line and closes on a later one, yet those lines are "
            f"records by themselves. Pass {option('quoting', 'csv')} for "
            f"{counted(quoted['rows'], 'record')}, or {spelled(quoting='none', **fitted)} for "
            f"{rows:,}."
        )

    def first_record(self, data: bytes) -> int:
        """The offset after any bad rows at the start, since those may be the inside of a cell."""
        start = 0
        if self.dialect.quoting and b'"' in data:
            for _, row in zip(range(64), self.dialect.rows(data, len(data), False), strict=False):
                if row.cells is None or (row.cells and len(row.cells) != self.dialect.width):
                    start = row.end
                elif start:
                    break
        return start

    def read(self, data: bytes, clean: bool, types: Types) -> Iterator[pa.RecordBatch]:
        wanted = {name: index for index, name in enumerate(self.names) if name in types}
        if clean:
            batches = [batch.columns for batch in self._arrow_table(data, [*wanted]).to_batches()]
        elif (grid := self.grid(data)) and not grid.clean:
            batches = [list(map(grid.column, wanted.values()))]
        else:
            columns = self.parse(data, len(data), final=True)[1]
            batches = [[columns[index] for index in wanted.values()]]
        for columns in batches:
            arrays = [
                cells.convert(column, types[name], self.thousands.get(name, ""))
                for name, column in zip(wanted, columns, strict=True)
            ]
            yield pa.record_batch(arrays, [*wanted])

    def _is_open(self, name: str, known: CellSorts) -> bool:
        """Whether more cells could change how a column is read."""
        if name in self.types:
            return self.types[name] in ("int", "float")
        return Seen.TEXT not in known.seen

    def finish(self, manifest: Manifest, tally: Counter[str]) -> "Delimited":
        if not self.layout.settled and not self.layout.csv_like and quotes_may_be_text(tally):
            raise ManifestError(
                f"{manifest.name}: there are quotes round values in "
                f"{counted(tally['needless'], 'row')}, though none needs them. Pass "
                f"{option('quoting', 'none')} to keep them, or {option('quoting', 'csv')} to take "
                "them off."
            )
        self._describe(manifest, tally)
        return replace(self, thousands=self._settle_numbers(manifest))

    def _describe(self, manifest: Manifest, tally: Counter[str]) -> None:
        dialect = self.dialect
        delimiter = _DELIMITER_NAMES.get(dialect.delimiter, repr(dialect.delimiter))
        traits = [f"text delimited by {delimiter}" if dialect.delimiter else "one column of text"]
        if dialect.overflow == "last":
            traits.append("the last field takes the rest of the line")
        traits.append("no header" if self.layout.header is None else "a header")
        if tally["quoted"] or not dialect.quoting:
            traits.append("CSV quoting" if dialect.quoting else "quotes are text")
        manifest.description, manifest.used = ", ".join(traits), ("fields",)
        if self.layout.header is not None and not tally["rows"]:
            advice = option("header", False)
            manifest.description = (
                f"there is only a header; if that line is a record, pass {advice}"
            )
        if tally["comment"]:
            manifest.notes.append(
                f"skipped {counted(tally['comment'], 'comment')} among the records"
            )
        if tally["short"] or tally["long"]:
            short, long = counted(tally["short"], "short row"), counted(tally["long"], "long row")
            manifest.notes.append(f"fitted {short} and {long} to {counted(dialect.width, 'field')}")
        if dialect.padded:
            manifest.warnings.append("dropped the spaces round its delimiters")
        if tally["bare"]:
            manifest.warnings.append(f"skipped {counted(tally['bare'], 'row')} of bare delimiters")
        if tally["header"]:
            manifest.warnings.append(f"skipped {counted(tally['header'], 'repeat')} of the header")
        for name in self.layout.unnamed:
            if manifest.columns[name].seen or name in self.types:
                manifest.warnings.append(renaming("", name, self.names.index(name)))
            else:
                del manifest.columns[name]
        if dropped := len(self.names) - len(manifest.columns):
            manifest.notes.append(f"dropped {counted(dropped, 'column')} without a name or a value")

    def _settle_numbers(self, manifest: Manifest) -> dict[str, str]:
        """Each field's mark of thousands. Semicolons are used where commas mark decimals."""
        semicolons, columns, marks = self.dialect.delimiter == ";", manifest.columns, {}
        local = {n: c for n in columns if semicolons and (c := columns[n].between_semicolons())}
        shown = any(Seen.COMMA_DECIMAL in columns[name].seen for name in local)
        for name, column in columns.items():
            kind = self.types.get(name)
            if not (kind in ("int", "float") if kind else name in local or column.type == _FLOAT):
                continue
            unsure = not (shown or kind) and (name not in local or Seen.INT in column.seen)
            mark = column.thousands_mark(kind, "." if semicolons and not unsure else None)
            if mark is None:
                raise self._unclear_number(manifest.name, name, column)
            marks[name] = mark
            columns[name] = local.get(name, column)
        return marks

    def _unclear_number(self, file: str, name: str, column: CellSorts) -> ManifestError:
        meanings = {"float": "decimals", "int": "thousands", "str": "text"}
        usual = "." if self.dialect.delimiter == ";" else None
        choices = [
            f"{option('types', {**self.types, name: kind})} for {meaning}"
            for kind, meaning in meanings.items()
            if kind == "str" or column.thousands_mark(kind, usual) is not None
        ]
        return ManifestError(
            f"{file}: in the field {name!r}, {column.example} may be a decimal or thousands, and "
            f"no other value shows which. Pass {' or '.join(choices)}."
        )

    def grid(self, data: bytes) -> Grid | None:
        """The block's cells, if every row is regular and good."""
        grid = find_grid(data, self.dialect) if is_utf8(data) else None
        if grid and self.layout.comments and self.layout.comments[0] in grid.initials():
            return None
        if grid and (header := self._repeatable_header):
            surplus = grid.row_lengths - len(header)
            if ((surplus == 0) | (surplus == len(BOM_UTF8))).any() and header in data:
                return None
        if grid and self.layout.paths_first and ord("T") in grid.initials():
            words = pc.match_substring_regex(grid.column(0), b"^(?:%b)$" % b"|".join(_TOTALS))
            grid = None if words.true_count else grid
        forced = ((i, self.types[n]) for i, n in enumerate(self.names) if n in self.types)
        if grid and all(t == "str" or cells.surely_fit(grid.column(i), t) for i, t in forced):
            return grid
        return None

    def parse(self, data: bytes, limit: int, final: bool) -> tuple[BlockSurvey, list[pa.Array]]:
        """Take a block row by row, and return its good rows as columns of text."""
        block, good = BlockSurvey(0, Counter()), list[list[bytes]]()
        tally, header, width = block.tally, self._repeatable_header, self.dialect.width
        suspect = bool(self.types) or not is_utf8(data)
        line, counted_to = 1, 0
        for row in self.dialect.rows(data, limit, final):
            start, block.size, found, quoted, sign, _ = row
            if found == []:
                continue
            if self.layout.comments and self.layout.is_comment(data, row):
                tally["comment"] += 1
                continue
            if quoted or sign:
                row.vote(tally, width)
            if found and not any(found) and not quoted and not self.layout.literal:
                tally["bare"] += 1
                continue
            if header and data[start : row.end].rstrip(b"\r\n").removeprefix(BOM_UTF8) == header:
                tally["header"] += 1
                continue
            if found and len(found) != width and self.layout.ragged:
                # It still counts against this way of reading quotes.
                tally.update(["bad", "short" if len(found) < width else "long"])
                row = row._replace(cells=(found := self.dialect.fitted(row, data)))
            if found and len(found) == width and not suspect and found[0] not in _TOTALS:
                good.append(found)
            elif reason := self._fault(data, row):
                line, counted_to = line + data.count(b"\n", counted_to, start), start
                text = data[start : row.end].rstrip(b"\r\n").decode(errors="backslashreplace")
                block.faults.append(Fault(line, reason, text))
            elif found:
                good.append(found)
        tally.update(rows=len(good), lines=data.count(b"\n", 0, block.size))
        columns = zip(*good, strict=True) if good else [()] * width
        return block, [strings(column) for column in columns]

    @property
    def _repeatable_header(self) -> bytes | None:
        """Files joined by `cat` repeat their header. In one column, that could be a value."""
        return self.layout.header if self.dialect.width > 1 and not self.layout.literal else None

    def _fault(self, data: bytes, row: TextRow) -> str | None:
        try:
            data[row.start : row.end].decode()
        except UnicodeDecodeError:
            return undecodable(self.encoding)
        if row.cells is None:
            # Without quoting, a quoted header would look like a record, and some rows too long.
            header = {"header": True} if b'"' in (self.layout.header or b"") else {}
            advice = spelled(quoting="none", **header, ragged=True)
            return (
                "a quote opens a value and does not close it at a delimiter. Double the quotes "
                f"inside a value, or if quotes are text, pass {advice}"
            )
        if len(row.cells) != self.dialect.width:
            return self._wrong_width(row.cells)
        if self.layout.paths_first and row.cells[0] in _TOTALS:
            return "this is a spreadsheet's row of totals, not a record"
        for name, cell in zip(self.names, row.cells, strict=True):
            try:
                cells.check(cell.decode(), self.types.get(name, "str"))
            except ValueError as error:
                return f"in the field {name!r}, {error}"
        return None

    def _wrong_width(self, found: list[bytes]) -> str:
        width = len(found)
        lone = f", in {found[0].decode()[:40]!r}" if width == 1 else ""
        fields = list(self.layout.advised_fields)
        advice = spelled(ragged=True, fields=fields) if fields else spelled(ragged=True)
        if width > len(fields or self.names):
            remedy = "Quote the value, or let the last field take the rest of the line"
        else:
            remedy = "Check the row, or give short rows empty values"
        fault = f"{counted(width, 'field')}, expected {self.dialect.width}{lone}"
        return f"{fault}. {remedy} with {advice}"

    def _arrow_table(self, data: bytes, names: list[str]) -> pa.Table:
        return pyarrow.csv.read_csv(
            pa.BufferReader(data),
            pyarrow.csv.ReadOptions(
                use_threads=False, block_size=len(data) + 1, column_names=self.names
            ),
            pyarrow.csv.ParseOptions(
                delimiter=self.dialect.delimiter,
                quote_char='"' if self.dialect.quoting else False,
            ),
            pyarrow.csv.ConvertOptions(
                check_utf8=False,
                column_types=dict.fromkeys(names, pa.string()),
                include_columns=names,
            ),
        )
