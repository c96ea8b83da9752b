"""`--transform`: the user's own function of a batch."""

import importlib
import importlib.util
import os
import sys
import threading
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from types import ModuleType
from typing import Any, Self

import pyarrow as pa

from mlindex.engine.pieces import Columns, Piece, key_of, read_pieces
from mlindex.engine.records import Records
from mlindex.engine.steps import Cast
from mlindex.engine.work import Needs
from mlindex.errors import ArgumentError, ManifestError
from mlindex.index.arrays import selectable
from mlindex.inputs import plain_batches
from mlindex.stages.base import Context, Flag, ListStage
from mlindex.stages.options import field_name
from mlindex.storage import StorageOptions
from mlindex.wording import option

_BATCH_ROWS = 1024
_importing = threading.Lock()


@dataclass(frozen=True)
class UserFunction:
    """A `function`, or else the one that `name` finds when it is imported from `folder`."""

    name: str
    function: Callable[[pa.RecordBatch], Any] | None = None
    folder: str = field(default_factory=os.getcwd)

    @classmethod
    def parse(cls, given: Any) -> "UserFunction":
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

    saved = __str__

    def loaded(self) -> Callable[[pa.RecordBatch], Any]:
        if self.function is not None:
            return self.function
        module, _, name = self.name.rpartition(":")
        try:
            function: Callable[[Any], Any] = getattr(_imported(module, self.folder), name)
        except Exception as error:
            raise ArgumentError(
                f"Cannot load {option('transform', self.name)}: {type(error).__name__}: {error}"
            ) from error
        return function


def _imported(module: str, folder: str) -> ModuleType:
    """The module of a name, or of a file. Two files may have one name, so each gets its own."""
    path = os.path.join(folder, module) if module.endswith(".py") else None
    folder = os.path.dirname(path) if path else folder
    if folder not in sys.path:  # As `python` would have it, for the module's own imports.
        sys.path.append(folder)
    if path is None:
        return importlib.import_module(module)
    name = f"mlindex_transform_{key_of(os.path.realpath(path))}"
    with _importing:
        if name not in sys.modules:
            spec = importlib.util.spec_from_file_location(name, path)
            assert spec is not None
            assert spec.loader is not None
            sys.modules[name] = importlib.util.module_from_spec(spec)
            try:
                spec.loader.exec_module(sys.modules[name])
            except BaseException:
                del sys.modules[name]
                raise
        return sys.modules[name]


@dataclass(frozen=True)
class Transform(ListStage[UserFunction]):
    name = "transform"
    flags = (
        Flag(
            "transform",
            "MODULE:FUNCTION",
            "change the records with a function of a pyarrow.RecordBatch",
            repeatable=True,
        ),
    )
    sets_fields = given_again = True
    idempotent = False

    @classmethod
    def parse(cls, options: Mapping[str, Any]) -> Self:
        given = options["transform"]
        listed = given if isinstance(given, list | tuple) else [given]
        return cls(tuple(map(UserFunction.parse, listed)))

    @classmethod
    def load(cls, saved: Any) -> Self:
        return cls(tuple(map(UserFunction, saved)))

    def needs(self, storage_options: StorageOptions | None) -> Needs:
        # A function may hold a model, which would be sent to another process with every task.
        return Needs(this_process=any(one.function for one in self.items))

    def schema(self, schema: pa.Schema, context: Context) -> None:
        for one in self.items:
            one.loaded()

    def apply(self, records: Records, context: Context) -> Records:
        for one in self.items if records.rows else ():
            records = records.measured(context.work)
            keys = tuple(key.top_field(records.schema) for key in context.protected)
            working = list(records.working_fields)
            # Nothing tells whether the function has changed, so no task with it has a key twice.
            how = (one, keys, tuple(field.name for field in working), None)
            pieces = [_Transformed(piece, *how, uuid.uuid4().hex) for piece in records.pieces]
            first = next(piece for piece in pieces if piece.rows)
            ((schema, changed),) = context.work.each(_Transformed.tried, [first])
            context.set_fields(changed, records.schema, "--transform")
            pieces = [replace(piece, schema=schema) for piece in pieces]
            schema = pa.schema([*schema, *working])
            records = replace(records, schema=schema, pieces=pieces, costly=True, holds_gil=True)
        return records


@dataclass(frozen=True)
class _Transformed:
    """The function does not see the fields `hidden`, and must leave those `protected` alone."""

    piece: Piece
    transform: UserFunction = field(compare=False)
    protected: tuple[str, ...]
    hidden: tuple[str, ...]
    schema: pa.Schema | None
    nonce: str

    @property
    def rows(self) -> int:
        return self.piece.rows

    def read(self, columns: Columns = None) -> Iterator[pa.RecordBatch]:
        function = self.transform.loaded()
        for whole in read_pieces([self.piece]):
            records, hidden = whole.drop_columns(list(self.hidden)), whole.select(self.hidden)
            for start in range(0, len(whole), _BATCH_ROWS):
                for batch in plain_batches(self._call(function, records.slice(start, _BATCH_ROWS))):
                    batch = batch if self.schema is None else self._fitted(batch, self.schema)
                    for name, column in zip(self.hidden, hidden[: len(batch)].columns, strict=True):
                        batch = batch.append_column(name, column)
                    hidden = hidden[len(batch) :]
                    yield batch

    def tried(self) -> tuple[pa.Schema, list[str]]:
        """The fields that the function makes of the first batch, and those that it changes."""
        given = next(read_pieces([self.piece])).drop_columns(list(self.hidden))[:_BATCH_ROWS]
        result = next(iter(plain_batches(self._call(self.transform.loaded(), given))))
        names = [field_name("transform", name) for name in result.schema.names]
        given = given[: len(result)]
        kept = (name for name in names if name in given.schema.names and name not in self.protected)
        return result.schema, [name for name in kept if not result[name].equals(given[name])]

    def _call(self, function: Callable[[Any], Any], batch: pa.RecordBatch) -> pa.RecordBatch:
        try:
            result = function(selectable(batch))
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
        for key in self.protected:
            if key in names and not result[key].equals(batch[key]):
                raise self._error(f"changed {key!r}, the key that the splits were made by")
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
