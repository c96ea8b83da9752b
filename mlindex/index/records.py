"""Records: a partition's stored rows, with its attributes, as dicts, Arrow batches or JSON."""

import base64
import datetime
import itertools
import json
import re
from collections import deque
from collections.abc import Mapping, Sequence
from operator import setitem
from typing import Any, TypeAlias

import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import ArrayLike

from mlindex.errors import ArgumentError
from mlindex.index.arrays import empty_batch, int_array, text_scalar
from mlindex.index.packs import (
    ATTENTION_MASK,
    POSITION_IDS,
    ROLE,
    PackFields,
    as_rows,
    is_list,
    piece_lengths,
    with_positions,
)
from mlindex.index.root import PartitionMeta, SourceMeta
from mlindex.wording import option

Record: TypeAlias = dict[str, Any]

SOURCE = "__source__"
ROW = "__row__"
BUCKET = "__bucket__"
PADDING = "__padding__"
SEED = "__seed__"

# JSON escapes only the controls below U+0020. A terminal obeys these too, or a reader may end the
# line at them: the other controls, the line separators, and the marks that turn text around.
_UNSAFE = re.compile("[\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


class RecordMaker:
    """Makes the records of one partition.

    `columns` picks among fields and attributes, and `prefixes` puts text before some of them.
    With a `record_format`, packs have their fields in `packs`, lose their `attention_mask`, and
    get `position_ids`, which holds their `seq_lens` until a batch is cut. Without one, as in a
    table or an export, they are as they are stored.
    """

    def __init__(
        self,
        source: SourceMeta,
        partition: PartitionMeta,
        *,
        columns: Sequence[str] | None = None,
        prefixes: Mapping[str, str] | None = None,
        with_source: bool = False,
        with_row: bool = False,
        with_seed: bool = False,
        record_format: str | None = None,
    ) -> None:
        attributes = {**source.attributes, **partition.attributes}
        names = [*source.schema.names, *attributes]
        names = names if columns is None else [name for name in columns if name in names]
        self.roles = {f.name: f.metadata.get(ROLE) for f in source.schema if f.metadata}
        if with_seed and SEED in names:
            raise ArgumentError(
                f"Source {source.name!r} stores a field called {SEED}, which "
                f"{option('with_seeds', True)} would overwrite. Leave it out with "
                f"{option('columns')}, or run `mlindex update INDEX --rename {SEED}=seed`."
            )
        self._source_name, self.packs, self._drops_mask = source.name, None, False
        packs = PackFields.of(source.schema) if record_format else None
        if packs and not set(packs.lists).isdisjoint(names):
            self.packs = packs
            # Given a mask, a model lets the documents of a pack see each other.
            self._drops_mask = columns is None and ATTENTION_MASK in packs.lists
            dropped = [POSITION_IDS, ATTENTION_MASK] if self._drops_mask else [POSITION_IDS]
            names = [name for name in names if name not in dropped]
        self.fields = [name for name in names if name not in attributes]
        self.constants = {name: attributes[name] for name in names if name in attributes}
        self._prefixes = {}
        for name, prefix in (prefixes or {}).items():
            if name in self.fields and source.schema.field(name).type != pa.null():
                self._prefixes[name] = text_scalar(prefix)
            elif self.constants.get(name) is not None:
                self.constants[name] = prefix + self.constants[name]
        if partition.bucket is not None:
            self.constants[BUCKET] = partition.bucket
        if with_source:
            self.constants[SOURCE] = source.name
        self._with_row, self.with_seed, self.record_format = with_row, with_seed, record_format
        added = {POSITION_IDS: self.packs, ROW: with_row, SEED: with_seed}
        keys = [*names, *self.constants, *(key for key, wanted in added.items() if wanted)]
        self._template = {key: self.constants.get(key) for key in keys}
        self._mutable = {
            name: value for name, value in self.constants.items() if isinstance(value, list | dict)
        }

    @property
    def keys(self) -> list[str]:
        return list(self._template)

    def shape(self, stored: pa.RecordBatch, rows: ArrayLike) -> pa.RecordBatch:
        """The columns that vary from record to record, seeds aside. `rows` count in the source."""
        batch = stored.select(self.fields)
        for name, prefix in self._prefixes.items():
            joined = pc.binary_join_element_wise(prefix, batch[name], text_scalar(""))
            batch = batch.set_column(self.fields.index(name), name, joined)
        if self.packs:
            batch = batch.append_column(POSITION_IDS, stored[self.packs.seq_lens])
        if self._drops_mask:
            self._check_mask(stored[ATTENTION_MASK], batch[POSITION_IDS])
        return batch.append_column(ROW, int_array(rows)) if self._with_row else batch

    def arrow_schema(self, stored: pa.Schema) -> pa.Schema:
        """The schema of what `arrow` gives."""
        shaped = self.shape(empty_batch(stored), [])
        if self.with_seed:
            shaped = shaped.append_column(SEED, int_array([]))
        return self.arrow(shaped).schema

    def dicts(self, shaped: pa.RecordBatch) -> list[Record]:
        """Fresh dicts, which share nothing that a caller could change."""
        records = list(map(dict.copy, itertools.repeat(self._template, shaped.num_rows)))
        for name, column in zip(shaped.schema.names, shaped.columns, strict=True):
            # This is `record[name] = value` for each record, with the loop in C.
            deque(map(setitem, records, itertools.repeat(name), field_values(name, column)), 0)
        for name, value in self._mutable.items():
            for record in records:
                record[name] = _copied(value)
        return records

    def records(self, stored: pa.RecordBatch) -> list[Record]:
        """Stored rows as dicts. Packs among them are as a sampler gives them."""
        if self.packs is None:
            return self.dicts(stored)
        length = self.packs.length
        rows = as_rows(self.shape(stored, []), self.packs, length)
        return self.dicts(with_positions(rows, length))

    def arrow(self, shaped: pa.RecordBatch) -> pa.RecordBatch:
        """The same records as `dicts` gives, as columns."""
        columns = [
            self._repeated(self.constants[key], shaped.num_rows)
            if key in self.constants
            else shaped[key]
            for key in self._template
        ]
        return pa.RecordBatch.from_arrays(columns, self.keys)

    def _check_mask(self, mask: pa.Array, seq_lens: pa.Array) -> None:
        if mask.flatten().cast(pa.bool_()).true_count < piece_lengths(seq_lens).sum():
            raise ArgumentError(
                f"The documents of {self._source_name!r} were padded before they were packed: "
                f"their {ATTENTION_MASK} has zeros. Build the source again, which takes that "
                f"padding out. To get the mask, name it in a sampler's {option('columns')}, or "
                "read the index with to_arrow()."
            )

    def _repeated(self, value: Any, rows: int) -> pa.Array:
        if value is None and self.record_format in ("numpy", "torch"):
            # It becomes a list of None, as text does. So it can share a batch with text.
            return pa.nulls(rows, pa.string())
        return pa.repeat(_scalar(value), rows)


def field_values(name: str, column: pa.Array) -> list[Any]:
    """`python_values`, or an error that names the field."""
    try:
        try:
            return python_values(column)
        except ValueError:  # Without pandas, Python has no nanoseconds. The build warns of this.
            return python_values(column.cast(_in_microseconds(column.type), safe=False))
    except (ValueError, OverflowError) as error:  # A year past 9999.
        raise ArgumentError(
            f"The field {name!r} has a value that Python cannot hold ({error}). Leave it out with "
            f"{option('columns')}, or use record_format='arrow'."
        ) from None


def _in_microseconds(kind: pa.DataType) -> pa.DataType:
    if pa.types.is_struct(kind):
        return pa.struct(field.with_type(_in_microseconds(field.type)) for field in kind)
    if pa.types.is_map(kind):
        return pa.map_(_in_microseconds(kind.key_type), _in_microseconds(kind.item_type))
    if is_list(kind):
        return pa.list_(_in_microseconds(kind.value_type))
    if getattr(kind, "unit", None) != "ns":
        return kind
    if pa.types.is_timestamp(kind):
        return pa.timestamp("us", kind.tz)
    return pa.duration("us") if pa.types.is_duration(kind) else pa.time64("us")


def python_values(column: pa.Array) -> list[Any]:
    """A column's values, with a JSON column's decoded."""
    if isinstance(column.type, pa.JsonType):
        return [None if text is None else json.loads(text) for text in column.storage.to_pylist()]
    values: list[Any] = column.to_pylist()
    return values


def _scalar(value: Any) -> pa.Scalar:
    if isinstance(value, str):
        return text_scalar(value)
    try:
        return pa.scalar(value)
    except (pa.ArrowException, OverflowError):  # No Arrow type holds it, as with [1, "a"].
        return pa.scalar(json.dumps(value), pa.json_())


def _copied(value: Any) -> Any:
    if isinstance(value, list):
        return [_copied(item) for item in value]
    if isinstance(value, dict):
        return {key: _copied(item) for key, item in value.items()}
    return value


def json_line(record: Record) -> bytes:
    """`record` as UTF-8, with its newline. Any record can be written.

    NaN and the infinities are written as Python's `json` reads them. Values that JSON lacks become
    text: bytes in Base64, times in ISO 8601, and the rest, such as decimals, as `str` gives them.
    """
    text = _ENCODER.encode(record)
    if not text.isascii() or "\x7f" in text:
        text = _UNSAFE.sub(lambda found: f"\\u{ord(found[0]):04x}", text)
    return f"{text}\n".encode(errors="backslashreplace")  # A lone surrogate becomes its escape.


def _as_text(value: Any) -> str:
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return value.isoformat() if isinstance(value, datetime.date | datetime.time) else str(value)


_ENCODER = json.JSONEncoder(ensure_ascii=False, check_circular=False, default=_as_text)
