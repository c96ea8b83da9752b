"""One schema for all of a source's inputs."""

import functools
import operator
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.compute as pc

from mlindex.engine.pieces import Runner
from mlindex.errors import ManifestError, unknown
from mlindex.index.arrays import is_number, strings
from mlindex.inputs.base.manifest import Manifest, TextPiece, Values
from mlindex.inputs.fitting import FittedPiece, Fitting, as_stored, completed, reopened
from mlindex.inputs.formats.lines import LinePiece
from mlindex.inputs.types.cells import ARROW_TYPES, NUMBERS, CellSorts, Seen, classify
from mlindex.inputs.types.names import usable_names
from mlindex.inputs.types.shapes import keys_as_data
from mlindex.inputs.types.tensors import is_stored_flat
from mlindex.wording import counted, option

# An index stores every field of every record, so keys that are ids make it grow with the square of
# the file. Fields that are merely rare are used more often than this, and are no reason to refuse.
_SPARSE_FIELDS, _SPARSE_CELLS, _USES_OF_AN_ID = 1000, 4_000_000, 3

_FOLDER = re.compile(r"/(\w+)=([^/]*)(?=/)")
_NULL = "__HIVE_DEFAULT_PARTITION__"

_MOST_VALUES = 500_000  # Of those with spare zeros. Later ones are not compared, to bound memory.
_DECIMAL, _PADDED = r"^-?[0-9]+\.[0-9]+$", r"^-?[0-9]+\.[0-9]*[1-9]0+$"  # 1.00 is no id.


class _TypesDifferError(ManifestError):
    """Two inputs, or an input and its source, that no one type of a field suits."""


class SourceSchema:
    """The fields of `manifests` together, or their fit to the `existing` schema of an append.

    `shown` is as in `Scan`, and `forced` are the types that the user set.
    """

    def __init__(
        self,
        manifests: Sequence[Manifest],
        forced: Mapping[str, str],
        existing: pa.Schema | None,
        shown: pa.Schema | None = None,
    ) -> None:
        self._forced, self.notes = forced, list[str]()
        found = list(dict.fromkeys(name for manifest in manifests for name in manifest.columns))
        names, self.warnings = usable_names(found)
        columns = dict(zip(names, found, strict=True))
        for name in forced:
            if name not in found and (existing is None or name not in existing.names):
                raise unknown(f"field in {option('types')}", name, found)
        _check_names(manifests, columns, existing)
        if existing is None:
            _check_density(manifests, len(found))
        self._merged = dict[tuple[str, type], Any]()
        old = {field.name: field for field in existing or ()}
        open_types = {field.name: field.type for field in shown or existing or ()}
        fields = []
        for name in old or names:
            column = columns.setdefault(name, name)
            having = [manifest for manifest in manifests if column in manifest.columns]
            self._merge(column, having)
            before = open_types.get(name, old[name].type) if old else pa.null()
            if old:
                kind = self._appended(column, having, old[name].type, before)
                fields.append(old[name].with_type(kind))
            else:
                fields.append(pa.field(name, self._first_type(column, having)))
            kinds = (self._own_type(column, m) for m in self._with_values(column, having))
            open_types[name] = reopened(fields[-1].type, functools.reduce(completed, kinds, before))
            self._warn_of_times(column, having)
        self.schema = pa.schema(fields, existing.metadata if existing else None)
        self.shown = pa.schema([(field.name, open_types[field.name]) for field in fields])
        self._columns = tuple(columns[field.name] for field in fields)

    @property
    def unforced_decimals(self) -> dict[str, CellSorts]:
        """The columns of delimited text that were detected as floats."""
        return {
            column: self._merged[column, CellSorts]
            for column, kind in zip(self._columns, self.schema.types, strict=True)
            if (column, CellSorts) in self._merged
            and kind == pa.float64()
            and column not in self._forced
        }

    def pieces(self, manifest: Manifest) -> tuple[list[FittedPiece], bool]:
        """A manifest's pieces, and whether only reading them can show that their values fit."""
        types, forced, unsure = {}, set(), False
        for column, field in zip(self._columns, self.schema, strict=True):
            known = manifest.columns.get(column)
            if isinstance(known, CellSorts | Values):
                own = self._own_type(column, manifest, field.type)
                as_is = pa.string() if isinstance(known, CellSorts) else pa.json_()
                types[column] = own = as_is if field.type == as_is else own
                unsure |= completed(own, field.type) != field.type
            elif known is not None and column not in manifest.blank:
                unsure |= known not in (field.type, pa.null())
                forced |= {column} & self._forced.keys()
        constants = {name: (text, types.pop(name)) for name, text in manifest.constants.items()}
        fitting = Fitting(manifest.name, self.schema, self._columns, frozenset(forced), constants)
        typed = (
            replace(p, types=types) if isinstance(p, TextPiece) else p for p in manifest.pieces
        )
        return [FittedPiece(piece, fitting) for piece in typed], unsure

    def _merge(self, column: str, having: list[Manifest]) -> None:
        for sort in (CellSorts, Values):
            if same := [m.columns[column] for m in having if isinstance(m.columns[column], sort)]:
                self._merged[column, sort] = functools.reduce(operator.or_, same)

    def _own_type(
        self, column: str, manifest: Manifest, beside: pa.DataType | None = None
    ) -> pa.DataType:
        """A column's type in one input. All delimited text shares one, and so does all JSON.

        Text that is only NA and the like has no type, `beside` numbers or flags from elsewhere.
        """
        known = manifest.columns[column]
        if column in self._forced:
            return ARROW_TYPES[self._forced[column]]
        if isinstance(known, pa.DataType):
            return known
        merged = self._merged[column, type(known)]
        among_numbers = beside is not None and (is_number(beside) or beside == pa.bool_())
        if among_numbers and isinstance(merged, CellSorts) and merged.seen == Seen.MISSING:
            return pa.null()
        return merged.type

    def _with_values(self, column: str, having: list[Manifest]) -> list[Manifest]:
        """Without inputs where the column is all null: pandas calls that a float, for one."""
        return [m for m in having if column in self._forced or column not in m.blank]

    def _first_type(self, column: str, having: list[Manifest]) -> pa.DataType:
        try:
            kind = self._unified(column, having, None)
        except _TypesDifferError:
            kind = self._unified(column, self._with_values(column, having), None)
        text = self._merged.get((column, CellSorts), CellSorts())
        if (
            text.seen & NUMBERS
            and text.example
            and kind == pa.string()
            and column not in self._forced
        ):
            self.notes.append(
                f"{column!r} has numbers, but stays text because of {text.example[:60]!r}; "
                f"{option('types')} sets a field's type"
            )
        untyped = all(isinstance(m.columns[column], CellSorts | Values) for m in having)
        return as_stored(kind) if untyped else kind

    def _appended(
        self, column: str, having: list[Manifest], kind: pa.DataType, shown: pa.DataType
    ) -> pa.DataType:
        """The source's type for a field, with what was open in it settled by the new values."""
        having = self._with_values(column, having)
        if as_stored(shown) != shown:
            new = self._unified(column, having, None)
            if _common(kind, new) != kind:
                kind = completed(completed(shown, new), kind)
        return self._unified(column, having, kind)

    def _unified(
        self, column: str, having: list[Manifest], fixed: pa.DataType | None
    ) -> pa.DataType:
        """The type that holds the column in all of `having`. It must be `fixed`, if that is set."""
        result, owner = (pa.null(), "") if fixed is None else (fixed, "the source")
        # Text goes last, as it can be read as numbers or left as it is.
        for manifest in sorted(having, key=lambda m: isinstance(m.columns[column], CellSorts)):
            is_text = isinstance(manifest.columns[column], CellSorts)
            own, free = self._own_type(column, manifest, result), column not in self._forced
            if own == result or (free and is_text and result == pa.string()):
                continue
            wider = _common(result, own)
            if pa.json_() in (result, own) and free and not is_text:
                wider = pa.json_()
            if fixed is not None and (_both_integers(own, fixed) or is_stored_flat(own, fixed)):
                wider = fixed
            if wider is None or (fixed is not None and wider != fixed):
                example = is_text and manifest.columns[column].example
                why = f" (it holds {example!r:.60})" if example else ""
                raise _TypesDifferError(
                    f"The field {column!r} is {own} in {manifest.name}{why}, but {result} in "
                    f"{owner}. {self._advice(column, having, fixed)}"
                )
            result, owner = wider, owner if wider == result else manifest.name
        return result

    def _advice(self, column: str, having: list[Manifest], fixed: pa.DataType | None) -> str:
        nested = any(self._own_type(column, manifest).num_fields for manifest in having)
        of_text = any(isinstance(manifest.columns[column], CellSorts) for manifest in having)
        kind = "json" if nested and not of_text else "str"
        types = option("types", {**self._forced, column: kind})
        if fixed is None:
            return f"To store both, pass {types}."
        if fixed == ARROW_TYPES[kind]:
            return f"To convert it, pass {types}."
        return "An append cannot change it. Make it a source of its own, or build the source again."

    def _warn_of_times(self, column: str, having: list[Manifest]) -> None:
        oddities = dict.fromkeys(m.odd_times[column] for m in having if column in m.odd_times)
        for oddity in () if column in self._forced else oddities:
            numbers = option("types", {**self._forced, column: "int"})
            nested = any(self._own_type(column, manifest).num_fields for manifest in having)
            self.warnings.append(
                f"the field {column!r} has {oddity}. Arrow batches keep them"
                + ("" if nested else f", and {numbers} stores them as numbers")
            )


def _both_integers(a: pa.DataType, b: pa.DataType) -> bool:
    if pa.types.is_list(a) and pa.types.is_list(b):
        return _both_integers(a.value_type, b.value_type)
    return bool(pa.types.is_integer(a) and pa.types.is_integer(b))


def _check_density(manifests: Sequence[Manifest], fields: int) -> None:
    rows = sum(manifest.rows for manifest in manifests)
    if fields <= _SPARSE_FIELDS or rows * fields <= _SPARSE_CELLS:
        return
    values = 0
    for manifest in manifests:
        own_rows = manifest.rows
        values += sum(getattr(column, "count", own_rows) for column in manifest.columns.values())
    if values < _USES_OF_AN_ID * fields:
        raise ManifestError(
            f"{manifests[0].name}: {counted(rows, 'record')} have {fields:,} different keys, each "
            f"used {values / fields:.3g} times on average. Past {_SPARSE_FIELDS:,} keys that are "
            f"used so rarely, the index would be nearly all nulls. {keys_as_data()}."
        )


def _check_names(
    manifests: Sequence[Manifest], columns: Mapping[str, str], existing: pa.Schema | None
) -> None:
    """Keys of JSON may come and go, but a table that lacks a column is probably another table."""
    tables = [m for m in manifests if not any(isinstance(c, Values) for c in m.columns.values())]
    tables = [table for table in tables if table.columns]
    if existing is not None:
        owner, wanted = "the source", [columns.get(name, name) for name in existing.names]
    elif tables:
        owner, wanted = tables[0].name, list(tables[0].columns)
    else:
        return
    strangers = [m for m in manifests if existing is not None and m.columns.keys() - wanted]
    for manifest in (*strangers, *(t for t in tables if t.columns.keys() != set(wanted))):
        names = list(manifest.columns)
        advice = "Make it a source of its own."
        if len(names) == len(wanted) and "f0" in (*names, *wanted):
            named = wanted if "f0" in names else names
            if existing is None or named is wanted:
                advice = f"If they are the same fields, pass {option('fields', named)}."
        elif existing is not None and set(names) < set(wanted):
            folders = "".join(f"{name}=VALUE/" for name in wanted if name not in names)
            advice = f"Put it in a folder named {folders:.300}, or make it a source of its own."
        raise ManifestError(
            f"{manifest.name} has the fields {', '.join(names):.300}, but {owner} has "
            f"{', '.join(wanted):.300}. {advice}"
        )


def _common(a: pa.DataType, b: pa.DataType) -> pa.DataType | None:
    if pa.null() in (a, b):
        return b if a == pa.null() else a
    try:
        schemas = [pa.schema([("", kind)]) for kind in (a, b)]
        return pa.unify_schemas(schemas, promote_options="permissive").field(0).type
    except pa.ArrowException:
        return None


def add_folder_fields(manifests: Sequence[Manifest], existing: pa.Schema | None) -> None:
    """Give files the fields in which their folders differ, or that an append's source has."""
    files = [manifest for manifest in manifests if manifest.path_field is None]
    folders = [dict(_FOLDER.findall(manifest.name)) for manifest in files]
    for name in dict.fromkeys(name for some in folders for name in some):
        differs = len({some.get(name) for some in folders}) > 1
        wanted = differs if existing is None else name in existing.names
        for manifest, some in zip(files, folders, strict=True):
            if name in manifest.columns:
                continue
            if wanted and (name in some or existing is None):
                text = manifest.constants[name] = unquote(some.get(name, "")).replace(_NULL, "")
                manifest.columns[name] = classify(strings([text.encode()]), CellSorts())
            elif name in some:
                manifest.notes.append(f"the folders' {name}=... is not read as a field")


def check_spellings(
    manifests: Sequence[Manifest],
    columns: Mapping[str, CellSorts],
    types: Mapping[str, str],
    run: Runner,
) -> None:
    """Stop if two cells of one of `columns` differ only in the zeros that end them.

    Few columns need a look, as a writer of numbers either fixes their places or drops such zeros.
    """
    for column, known in columns.items():
        if not known.padded or len(known.places) < 2:
            continue
        having = (m for m in manifests if isinstance(m.columns.get(column), CellSorts))
        having = (m for m in having if column not in m.constants)
        pieces = [piece for m in having for piece in m.pieces if isinstance(piece, LinePiece)]
        padded = pa.nulls(0, pa.string())
        for found in run(partial(_padded, piece, column) for piece in pieces):
            padded = _first_distinct(padded, found)
        tasks = (partial(_twins, piece, column, padded) for piece in pieces if len(padded))
        for twins in filter(None, run(tasks)):
            text, number = (option("types", {**types, column: k}) for k in ("str", "float"))
            raise ManifestError(
                f"The field {column!r} has both {twins[0]} and {twins[1]}, which are the same "
                f"number. Pass {text} if they are ids, or {number} if they are numbers."
            )


def _padded(piece: LinePiece, column: str) -> pa.Array:
    padded = pa.nulls(0, pa.string())
    for cells in _matching_cells(piece, column, _PADDED):
        padded = _first_distinct(padded, cells)
    return padded


def _twins(piece: LinePiece, column: str, padded: pa.Array) -> tuple[str, str] | None:
    """One of `padded`, and a cell that differs from it only in its last zeros."""
    stems = pc.ascii_rtrim(padded, "0")
    for cells in _matching_cells(piece, column, _DECIMAL):
        others = padded.take(pc.index_in(pc.ascii_rtrim(cells, "0"), stems))
        for place in pc.indices_nonzero(pc.not_equal(cells, others))[:1].to_pylist():
            return others[place].as_py(), cells[place].as_py()
    return None


def _matching_cells(piece: LinePiece, column: str, pattern: str) -> Iterator[pa.Array]:
    for batch in replace(piece, types={column: pa.string()}).read():
        cells = pc.ascii_trim(batch[column], " ")
        yield cells.filter(pc.match_substring_regex(cells, pattern))


def _first_distinct(known: pa.Array, more: pa.Array) -> pa.Array:
    full = len(known) >= _MOST_VALUES
    return known if full else pa.concat_arrays([known, more]).unique()[:_MOST_VALUES]
