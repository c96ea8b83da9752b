"""`--transform`: the user's own function of a batch."""

import importlib
import os
import sys
import uuid
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import pyarrow as pa

from mlindex.builder.running import Work
from mlindex.builder.tasks import key_of, read_pieces
from mlindex.builder.values import field_name
from mlindex.engine.pieces import Piece
from mlindex.errors import ArgumentError, ManifestError
from mlindex.inputs import plain_batches
from mlindex.stages.records import Cast, Records
from mlindex.wording import option

_BATCH_ROWS = 1024


@dataclass(frozen=True)
class Transform:
    """A `function`, or else the one that `name` finds when it is imported from `folder`."""

    name: str
    function: Callable[[pa.RecordBatch], Any] | None = None
    folder: str = field(default_factory=os.getcwd)

    @classmethod
    def parse(cls, given: Any) -> "Transform":
        if callable(given):
            named = given if hasattr(given, "__qualname__") else type(given)
            return cls(f"{named.__module__}:{named.__qualname__}", given)
        if not isinstance(given, str) or not all(given.rpartition(":")):
            raise ArgumentError(
                f"{option('transform')} must be a function or MODULE:FUNCTION, not {given!r}."
            )
        return cls(given)

    def __str__(self) -> str:
        return self.name

    def loaded(self) -> Callable[[pa.RecordBatch], Any]:
        if self.function is not None:
            return self.function
        module, _, name = self.name.rpartition(":")
        folder = self.folder
        if module.endswith(".py"):
            folder, module = os.path.split(os.path.join(folder, module.removesuffix(".py")))
        if folder not in sys.path:  # As `python -m` would have it.
            sys.path.append(folder)
        try:
            function: Callable[[Any], Any] = getattr(importlib.import_module(module), name)
        except Exception as error:
            raise ArgumentError(
                f"Cannot load {option('transform', self.name)}: {type(error).__name__}: {error}"
            ) from error
        return function

    def apply(self, records: Records, protected: str | None, work: Work) -> Records:
        """The transformed records. The function must leave the field `protected` as it is."""
        # Nothing tells whether the function has changed, so no task with it has a key twice.
        pieces = [_Transformed(p, self, protected, None, uuid.uuid4().hex) for p in records.pieces]
        if not pieces:
            return records
        (schema,) = work.journal.run([partial(_first_schema, pieces[0])])
        pieces = [replace(piece, schema=schema) for piece in pieces]
        return replace(records, schema=schema, pieces=pieces, costly=True)


def _first_schema(piece: "_Transformed") -> pa.Schema:
    schema = next(piece.read()).schema
    for name in schema.names:
        field_name("transform", name)
    return schema


@dataclass(frozen=True)
class _Transformed:
    piece: Piece
    transform: Transform
    protected: str | None
    schema: pa.Schema | None
    nonce: str

    @property
    def rows(self) -> int:
        return self.piece.rows

    @property
    def key(self) -> str:
        return key_of(self.nonce)

    def read(self) -> Iterator[pa.RecordBatch]:
        function = self.transform.loaded()
        for whole in read_pieces([self.piece]):
            for start in range(0, len(whole), _BATCH_ROWS):
                for batch in plain_batches(self._call(function, whole.slice(start, _BATCH_ROWS))):
                    yield batch if self.schema is None else self._fitted(batch, self.schema)

    def _call(self, function: Callable[[Any], Any], batch: pa.RecordBatch) -> pa.RecordBatch:
        try:
            result = function(batch)
        except Exception as error:
            raise self._error(f"raised {type(error).__name__}: {error}") from error
        if isinstance(result, pa.Table):
            columns = [column.combine_chunks() for column in result.columns]
            result = pa.record_batch(columns, names=result.schema.names)
        if not isinstance(result, pa.RecordBatch):
            raise self._error(f"returned {type(result).__name__}, not a pyarrow.RecordBatch")
        if len(result) != len(batch) or not result.num_columns:
            raise self._error(
                f"turned {len(batch):,} records into {len(result):,}. To drop some, return a field "
                f"that marks them, and use {option('where')}"
            )
        if len(set(names := result.schema.names)) < len(names):
            raise self._error(f"returned two fields of one name, among {', '.join(names):.300}")
        if self.protected in names and not result[self.protected].equals(batch[self.protected]):
            raise self._error(f"changed {self.protected!r}, the key that the splits were made by")
        return result

    def _fitted(self, batch: pa.RecordBatch, schema: pa.Schema) -> pa.RecordBatch:
        if set(batch.schema.names) != set(schema.names):
            raise self._error(
                f"returned {_listed(schema.names)}, and then {_listed(batch.column_names)}"
            )
        try:
            return batch if batch.schema == schema else Cast(schema)(batch)
        except ManifestError as error:
            raise self._error(
                f"must give each field one type, as in pyarrow.array(values, type). {error}"
            ) from None

    def _error(self, what: str) -> ManifestError:
        return ManifestError(f"The transform {self.transform} {what.removesuffix('.')}.")


def _listed(names: Sequence[str]) -> str:
    return f"the fields {', '.join(names):.300}"
