"""One schema for all of a source's inputs.

A type is *open* where no value has shown it yet, as in a field that is always null or always `[]`.
Arrow's null type stands for each such part. An index stores text there, and an append may settle
the part as something else.
"""

import functools
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.compute as pc

from mlindex.engine.pieces import Runner
from mlindex.errors import ManifestError, unknown
from mlindex.index.arrays import is_number, strings
from mlindex.inputs.base.manifest import Manifest, TextPiece, Values
from mlindex.inputs.fitting import FittedPiece, is_stored_flat
from mlindex.inputs.formats.lines import LinePiece
from mlindex.inputs.types.cells import ARROW_TYPES, ARXIV_ID, NUMBERS, CellSorts, Seen, classify
from mlindex.inputs.types.plain import usable_names
from mlindex.inputs.types.shapes import keys_as_data
from mlindex.wording import counted, option

# An index stores every field of every record, so keys that are ids make it grow with the square of
# the file. Fields that are merely rare are used more often than this, and are no reason to refuse.
_SPARSE_FIELDS, _SPARSE_CELLS, _USES_OF_AN_ID = 1000, 4_000_000, 3

_FOLDER = re.compile(r"/(\w+)=([^/]*)(?=/)")
_NULL = "__HIVE_DEFAULT_PARTITION__"

_MOST_VALUES = 500_000  # Of those with spare zeros. Later ones are not compared, to bound memory.
_DECIMAL, _PADDED = r"^-?[0-9]+\.[0-9]+$", r"^-?[0-9]+\.[0-9]*[1-9]0+$"  # 1.00 is no id.
_ID_NAME = re.compile(r"(?i:(?<![a-z])(?:id|code|arxiv))$|[a-z]I[dD]$")
_VERSION_NAME = re.compile(r"(?i)(?<![a-z])version$")
_OPEN = pa.null()


class _TypesDifferError(ManifestError):
    """Two inputs, or an input and its source, that no one type of a field suits."""


class SourceSchema:
    """The fields of `manifests` together, or their fit to the `existing` schema of an append.

    `shown` is as in `Scan`, and `types` are those that the user set.
    """

    def __init__(
        self,
        manifests: Sequence[Manifest],
        types: Mapping[str, str],
        existing: pa.Schema | None,
        shown: pa.Schema | None,
    ) -> None:
        _add_folder_fields(manifests, existing)
        found = list(dict.fromkeys(name for manifest in manifests for name in manifest.columns))
        names, self.warnings = usable_names(found)
        columns = dict(zip(names, found, strict=True))
        for name in types:
            if name not in found and (existing is None or name not in existing.names):
                raise unknown(f"field in {option('types')}", name, found)
        _check_names(manifests, columns, existing)
        if existing is None:
            _check_density(manifests, len(found))
        old = {field.name: field for field in existing or ()}
        open_types = {field.name: field.type for field in (*(existing or ()), *(shown or ()))}
        self._manifests, self._columns = manifests, dict[str, _SourceColumn]()
        self.notes, fields = list[str](), []
        for name in old or names:
            column = self._columns[name] = _SourceColumn(columns.get(name, name), manifests, types)
            before = open_types.get(name, pa.null())
            if old:
                fields.append(old[name].with_type(column.appended_type(old[name].type, before)))
            else:
                fields.append(pa.field(name, column.first_type()))
                self.notes += column.notes(fields[-1].type)
            open_types[name] = _reopened(fields[-1].type, column.shown_type(before))
            self.warnings += column.warnings()
        self.schema = pa.schema(fields, existing.metadata if existing else None)
        self.shown = pa.schema([(field.name, open_types[field.name]) for field in fields])

    def pieces(self, run: Runner) -> list[list[FittedPiece]]:
        """Each manifest's pieces. Where only reading can show that values fit, they are read."""
        for field in self.schema:
            if field.type == pa.float64():
                self._columns[field.name].check_spellings(run)
        fitted = [self._fitted(manifest) for manifest in self._manifests]
        list(run(piece.check for pieces, unsure in fitted if unsure for piece in pieces))
        return [pieces for pieces, _ in fitted]

    def _fitted(self, manifest: Manifest) -> tuple[list[FittedPiece], bool]:
        """A manifest's pieces, and whether some of their values may not fit."""
        types, forced, unsure = {}, set(), False
        for column, kind in zip(self._columns.values(), self.schema.types, strict=True):
            known = manifest.columns.get(column.name)
            if isinstance(known, CellSorts | Values):
                as_is = pa.string() if isinstance(known, CellSorts) else pa.json_()
                types[column.name] = as_is if kind == as_is else column.type_in(manifest, kind)
                unsure |= _completed(types[column.name], kind) != kind
            elif known is not None and column.name not in manifest.blank:
                unsure |= known not in (kind, pa.null())
                if column.is_forced:
                    forced.add(column.name)
        names = {name: column.name for name, column in self._columns.items()}
        constants = {name: (text, types.pop(name)) for name, text in manifest.constants.items()}
        typed = (
            replace(p, types=types) if isinstance(p, TextPiece) else p for p in manifest.pieces
        )
        how = (manifest.name, self.schema, names, frozenset(forced), constants)
        return [FittedPiece(piece, *how) for piece in typed], unsure


class _SourceColumn:
    """The column `name` in all of a source's inputs. `types` are those that the user set."""

    def __init__(self, name: str, manifests: Sequence[Manifest], types: Mapping[str, str]) -> None:
        self.name, self.is_forced, self._types = name, name in types, types
        self._having = [manifest for manifest in manifests if name in manifest.columns]
        # Where it is all null, its type says little: pandas calls that a float, for one.
        self._filled = [m for m in self._having if self.is_forced or name not in m.blank]
        self._text, self._values = CellSorts(), Values("null")
        for known in (manifest.columns[name] for manifest in self._having):
            if isinstance(known, CellSorts):
                self._text |= known
            elif isinstance(known, Values):
                self._values |= known
        text = self._text
        # No id is below 1, as the scores in `acc_id` or `p_code` are, but a version may be.
        is_named = bool(_VERSION_NAME.search(name) or (_ID_NAME.search(name) and not text.small))
        self._holds_ids = text.type == pa.float64() and (
            text.seen in Seen.ARXIV | Seen.MISSING or (text.padded and is_named)
        )

    def type_in(self, manifest: Manifest, beside: pa.DataType = _OPEN) -> pa.DataType:
        """Its type in one input. All delimited text shares one, and so does all JSON.

        `beside` numbers or flags from elsewhere, text that is only NA and the like has no type.
        """
        known = manifest.columns[self.name]
        if self.is_forced:
            return ARROW_TYPES[self._types[self.name]]
        if not isinstance(known, CellSorts):
            return self._values.type if isinstance(known, Values) else known
        among_numbers = is_number(beside) or beside == pa.bool_()
        if self._holds_ids and (self._text.padded or not among_numbers):
            return pa.string()
        return _OPEN if among_numbers and self._text.seen == Seen.MISSING else self._text.type

    def first_type(self) -> pa.DataType:
        try:
            kind = self._unified(self._having, None)
        except _TypesDifferError:
            kind = self._unified(self._filled, None)
        untyped = all(isinstance(m.columns[self.name], CellSorts | Values) for m in self._having)
        return _as_stored(kind) if untyped else kind

    def appended_type(self, kind: pa.DataType, shown: pa.DataType) -> pa.DataType:
        """The source's type, with what was open in it settled by the new values."""
        if _as_stored(shown) != shown:
            new = self._unified(self._filled, None)
            if _common(kind, new) != kind:
                kind = _completed(_completed(shown, new), kind)
        return self._unified(self._filled, kind)

    def shown_type(self, before: pa.DataType) -> pa.DataType:
        """The open type `before`, with what these inputs show."""
        return functools.reduce(_completed, map(self.type_in, self._filled), before)

    def notes(self, kind: pa.DataType) -> Iterator[str]:
        text = self._text
        why = (
            "they look like ids"
            if self._holds_ids
            else text.example and f"of {text.example[:60]!r}"
        )
        if why and text.seen & NUMBERS and kind == pa.string() and not self.is_forced:
            yield (
                f"{self.name!r} has numbers, but stays text because {why}; {option('types')} sets "
                "a field's type"
            )

    def warnings(self) -> Iterator[str]:
        found = (m.odd_times[self.name] for m in self._having if self.name in m.odd_times)
        for oddity in () if self.is_forced else dict.fromkeys(found):
            advice = f", and {self._option('int')} stores them as numbers"
            yield f"the field {self.name!r} has {oddity}. Arrow batches keep them" + (
                "" if self._is_nested(self._having) else advice
            )

    def check_spellings(self, run: Runner) -> None:
        """Stop if cells of text may be ids, which as floats would lose the zeros that end them.

        Few columns need a look, as a writer of numbers either fixes their places or drops such
        zeros.
        """
        if self.is_forced or not self._text.padded or len(self._text.places) < 2:
            return
        having = (m for m in self._having if self._is_text(m) and self.name not in m.constants)
        pieces = [piece for m in having for piece in m.pieces if isinstance(piece, LinePiece)]
        padded = pa.nulls(0, pa.string())
        for found in run(partial(_padded, piece, self.name) for piece in pieces):
            padded = _first_distinct(padded, found)
        if not len(padded):
            return
        if twins := next(
            filter(None, run(partial(_twins, p, self.name, padded) for p in pieces)), None
        ):
            sign = f"both {twins[0]} and {twins[1]}, which are the same number"
        elif not pc.match_substring_regex(padded, f"^(?:{ARXIV_ID})$").false_count:
            sign = f"{padded[0]}, which looks like an id of arXiv, beside values that do not"
        else:
            return
        raise ManifestError(
            f"The field {self.name!r} has {sign}. Pass {self._option('str')} if they are ids, or "
            f"{self._option('float')} if they are numbers."
        )

    def _unified(self, having: list[Manifest], fixed: pa.DataType | None) -> pa.DataType:
        """The type that holds the column in all of `having`. It must be `fixed`, if that is set."""
        result, owner = (_OPEN, "") if fixed is None else (fixed, "the source")
        # Text goes last, as it can be read as numbers or left as it is.
        for manifest in sorted(having, key=self._is_text):
            own, is_text = self.type_in(manifest, result), self._is_text(manifest)
            if own == result or (is_text and not self.is_forced and result == pa.string()):
                continue
            wider = _common(result, own)
            if pa.json_() in (result, own) and not (is_text or self.is_forced):
                wider = pa.json_()
            if fixed is not None and (_both_integers(own, fixed) or is_stored_flat(own, fixed)):
                wider = fixed
            if wider is None or (fixed is not None and wider != fixed):
                example = is_text and manifest.columns[self.name].example
                why = f" (it holds {example!r:.60})" if example else ""
                raise _TypesDifferError(
                    f"The field {self.name!r} is {own} in {manifest.name}{why}, but {result} in "
                    f"{owner}. {self._advice(having, fixed)}"
                )
            result, owner = wider, owner if wider == result else manifest.name
        return result

    def _advice(self, having: list[Manifest], fixed: pa.DataType | None) -> str:
        kind = "json" if self._is_nested(having) and not any(map(self._is_text, having)) else "str"
        if fixed is None:
            return f"To store both, pass {self._option(kind)}."
        if fixed == ARROW_TYPES[kind]:
            return f"To convert it, pass {self._option(kind)}."
        if self._holds_ids and fixed == pa.float64():
            return (
                f"Its values look like ids. To drop the zeros that end them, pass "
                f"{self._option('float')}. To keep those, build the source again."
            )
        return "An append cannot change it. Make it a source of its own, or build the source again."

    def _is_text(self, manifest: Manifest) -> bool:
        return isinstance(manifest.columns[self.name], CellSorts)

    def _is_nested(self, having: list[Manifest]) -> bool:
        return any(self.type_in(manifest).num_fields for manifest in having)

    def _option(self, kind: str) -> str:
        return option("types", {**self._types, self.name: kind})


def _add_folder_fields(manifests: Sequence[Manifest], existing: pa.Schema | None) -> None:
    """Give files the fields of folders such as `label=cat/`, as Hive, Spark and pyarrow write them.

    Those are the ones in which their folders differ, or that an append's source has.
    """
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


def _both_integers(a: pa.DataType, b: pa.DataType) -> bool:
    if pa.types.is_list(a) and pa.types.is_list(b):
        return _both_integers(a.value_type, b.value_type)
    return bool(pa.types.is_integer(a) and pa.types.is_integer(b))


def _as_stored(kind: pa.DataType) -> pa.DataType:
    """The type with text for its unknown parts."""
    if pa.types.is_list(kind):
        return pa.list_(_as_stored(kind.value_type))
    if pa.types.is_struct(kind):
        return pa.struct([(field.name, _as_stored(field.type)) for field in kind])
    return pa.string() if kind == _OPEN else kind


def _completed(kind: pa.DataType, other: pa.DataType) -> pa.DataType:
    """`kind`, with its unknown parts taken from `other`."""
    if kind == _OPEN or (kind == pa.list_(_OPEN) and other == pa.json_()):
        return other
    if pa.types.is_list(kind) and (pa.types.is_list(other) or pa.types.is_fixed_size_list(other)):
        return pa.list_(_completed(kind.value_type, other.value_type))
    if pa.types.is_struct(kind) and pa.types.is_struct(other):
        others = {field.name: field.type for field in other}
        return pa.struct([(f.name, _completed(f.type, others.get(f.name, f.type))) for f in kind])
    return kind


def _reopened(kind: pa.DataType, shown: pa.DataType) -> pa.DataType:
    """`kind`, with the parts unknown that are so in `shown`."""
    if pa.types.is_list(kind) and pa.types.is_list(shown):
        return pa.list_(_reopened(kind.value_type, shown.value_type))
    if pa.types.is_struct(kind) and pa.types.is_struct(shown):
        parts = {field.name: field.type for field in shown}
        return pa.struct([(f.name, _reopened(f.type, parts.get(f.name, f.type))) for f in kind])
    return shown if shown == _OPEN else kind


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
