"""One schema for all of a source's inputs, and batches made to fit it."""

import functools
import operator
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from mlindex.errors import ManifestError, MlindexError, unknown
from mlindex.manifests.manifest import Chunk, Manifest, Types, Values, digest, usable_names
from mlindex.manifests.types import cells
from mlindex.manifests.types.cells import ARROW_TYPES, Cells, Seen
from mlindex.manifests.types.shapes import to_json, type_of

_NUMBERS = Seen.INT | Seen.DECIMAL | Seen.GROUPED | Seen.LOCAL


@dataclass(frozen=True)
class Layout:
    """How an input's columns become the source's fields.

    `columns` is the input's name for each field of `schema`, and `types` what its text is parsed
    as. Typed columns in `forced` are converted as `--types` asks.
    """

    name: str
    schema: pa.Schema
    columns: tuple[str, ...]
    types: Types
    forced: frozenset[str]


@dataclass(frozen=True)
class FittedPiece:
    chunk: Chunk
    layout: Layout

    @property
    def rows(self) -> int:
        return self.chunk.rows

    @property
    def key(self) -> str:
        layout = self.layout
        fields = [(field.name, str(field.type)) for field in layout.schema]
        return digest(self.chunk.key, fields, layout.columns, sorted(layout.forced))

    def read(self) -> Iterator[pa.RecordBatch]:
        layout, rows = self.layout, 0
        for batch in self.chunk.read(layout.types):
            if (rows := rows + batch.num_rows) > self.rows:
                break
            if batch.num_rows:
                named = zip(layout.columns, layout.schema, strict=True)
                arrays = [self._fit(batch, column, field.type) for column, field in named]
                yield pa.record_batch(arrays, schema=layout.schema)
        if rows != self.rows:
            raise ManifestError(f"{layout.name} changed during the build.")

    def check(self) -> None:
        """Raise now if some value does not fit."""
        for _ in self.read():
            pass

    def _fit(self, batch: pa.RecordBatch, column: str, to: pa.DataType) -> pa.Array:
        index = batch.schema.get_field_index(column)
        if index < 0 or batch.schema.field(index).type == pa.null():
            return pa.nulls(batch.num_rows, to)
        array = batch.column(index)
        try:
            if array.type == to:
                return array
            if column in self.layout.forced and array.type == pa.string():
                kind = next(kind for kind, known in ARROW_TYPES.items() if known == to)
                values = [cells.parse(cell or "", kind) for cell in array.to_pylist()]
                return to_json(column, values) if kind == "json" else pa.array(values, to)
            return to_json(column, array.to_pylist()) if to == pa.json_() else array.cast(to)
        except MlindexError:
            raise
        except (pa.ArrowException, ValueError) as error:
            raise ManifestError(
                f"{self.layout.name}: the field {column!r} does not fit the type {to}: {error}"
            ) from None


class SourceSchema:
    """The fields of `manifests` together, or their fit to the `existing` schema of an append."""

    def __init__(
        self, manifests: Sequence[Manifest], forced: Mapping[str, str], existing: pa.Schema | None
    ) -> None:
        self._forced = forced
        found = list(dict.fromkeys(name for manifest in manifests for name in manifest.columns))
        names, self.notes = usable_names(found)
        columns = dict(zip(names, found, strict=True))
        for name in forced:
            if name not in found and (existing is None or name not in existing.names):
                raise unknown("field in --types", name, found)
        _check_names(manifests, columns, existing)
        self._merged = dict[tuple[str, type], Any]()
        fields = {}
        for name in names if existing is None else existing.names:
            column = columns.setdefault(name, name)
            having = [manifest for manifest in manifests if column in manifest.columns]
            fixed = None if existing is None else existing.field(name).type
            fields[name] = self._type(column, having, fixed)
        self.schema = pa.schema(fields.items()) if existing is None else existing
        self._columns = tuple(columns[name] for name in fields)

    def pieces(self, manifest: Manifest) -> tuple[list[FittedPiece], bool]:
        """A manifest's pieces, and whether only reading them can show that their values fit."""
        types, forced, unsure = {}, set(), False
        for column, field in zip(self._columns, self.schema, strict=True):
            known = manifest.columns.get(column)
            if isinstance(known, Cells | Values):
                own = self._own_type(column, known)
                as_is = pa.string() if isinstance(known, Cells) else pa.json_()
                types[column] = own = as_is if field.type == as_is else own
                unsure |= own not in (field.type, pa.null()) and not _only_fills(own, field.type)
            elif known is not None:
                unsure |= known not in (field.type, pa.null())
                forced |= {column} & self._forced.keys()
        layout = Layout(manifest.name, self.schema, self._columns, types, frozenset(forced))
        return [FittedPiece(chunk, layout) for chunk in manifest.chunks], unsure

    def _own_type(self, column: str, known: Any) -> pa.DataType:
        """The type that all the inputs of the same sort as `known` agree on."""
        if column in self._forced:
            return ARROW_TYPES[self._forced[column]]
        if isinstance(known, pa.DataType):
            return known
        merged = self._merged[column, type(known)]
        return merged.type if isinstance(merged, Cells) else type_of(merged.shape)

    def _type(self, column: str, having: list[Manifest], fixed: pa.DataType | None) -> pa.DataType:
        for sort in (Cells, Values):
            if same := [m.columns[column] for m in having if isinstance(m.columns[column], sort)]:
                self._merged[column, sort] = functools.reduce(operator.or_, same)
        text = self._merged.get((column, Cells), Cells())
        result, owner = (pa.null(), "") if fixed is None else (fixed, "the source")
        # Text goes last, as it can be read as numbers or left as it is.
        for manifest in sorted(having, key=lambda m: isinstance(m.columns[column], Cells)):
            known = manifest.columns[column]
            own, free = self._own_type(column, known), column not in self._forced
            if own == result or (free and isinstance(known, Cells) and result == pa.string()):
                continue
            wider = _common(result, own)
            if pa.json_() in (result, own) and free and not isinstance(known, Cells):
                wider = pa.json_()
            if fixed is not None and pa.types.is_integer(fixed) and pa.types.is_integer(own):
                wider = fixed
            if wider is None or (fixed is not None and wider != fixed):
                why = (
                    f" (it holds {text.example!r:.60})" if known in [text] and text.example else ""
                )
                advice = (
                    "Choose one with --types." if fixed is None else "An append cannot change it."
                )
                raise ManifestError(
                    f"The field {column!r} is {own} in {manifest.name}{why}, but {result} in "
                    f"{owner}. {advice}"
                )
            result, owner = wider, owner if wider == result else manifest.name
        if fixed is None and text.seen & _NUMBERS and text.example and text.type == pa.string():
            self.notes.append(
                f"{column!r} has numbers, but stays text because of {text.example[:60]!r}; "
                "--types sets a field's type"
            )
        untyped = all(isinstance(m.columns[column], Cells | Values) for m in having)
        return _filled(result) if fixed is None and untyped else result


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
        headless = "f0" in manifest.columns or "f0" in wanted
        raise ManifestError(
            f"{manifest.name} has the fields {', '.join(manifest.columns):.300}, but {owner} has "
            f"{', '.join(wanted):.300}. "
            + ("Name the fields with --fields." if headless else "Make it a source of its own.")
        )


def _common(a: pa.DataType, b: pa.DataType) -> pa.DataType | None:
    if pa.null() in (a, b):
        return b if a == pa.null() else a
    try:
        schemas = [pa.schema([("", kind)]) for kind in (a, b)]
        return pa.unify_schemas(schemas, promote_options="permissive").field(0).type
    except pa.ArrowException:
        return None


def _filled(kind: pa.DataType) -> pa.DataType:
    """Text where no value has shown a type, so that an append can bring some."""
    if pa.types.is_list(kind):
        return pa.list_(_filled(kind.value_type))
    if pa.types.is_struct(kind):
        return pa.struct([(field.name, _filled(field.type)) for field in kind])
    return pa.string() if kind == pa.null() else kind


def _only_fills(own: pa.DataType, to: pa.DataType) -> bool:
    return bool(_filled(own) == to)
