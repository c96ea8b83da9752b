"""`--compute`: a field from a DuckDB expression of one record."""

import contextlib
import functools
import json
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Self

import pyarrow as pa

from mlindex.engine.records import Records
from mlindex.engine.steps import SetField
from mlindex.errors import ArgumentError, ManifestError, MissingExtraError
from mlindex.index.arrays import empty_batch
from mlindex.inputs import plain_batches, plain_type
from mlindex.stages.base import Context, Flag, ListStage
from mlindex.stages.options import Pair, field_name, pairs, quoted
from mlindex.wording import option

_SETTINGS = {
    "threads": 1,  # The tasks are what runs in parallel.
    "enable_external_access": False,
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "python_enable_replacements": False,
}
# The kinds of expression that look beyond one record, or at no particular field.
_REFUSED = {
    "WINDOW": "a window",
    "SUBQUERY": "a subquery",
    "STAR": "* or COLUMNS",
    "PARAMETER": "a parameter",
    "POSITIONAL_REFERENCE": "a column's number",
}
# DuckDB gives these the same mark as every function that depends on the time zone.
_BARE_CLOCKS = ("current_date", "current_time", "current_timestamp", "localtime", "localtimestamp")
_CLOCKS = (
    *_BARE_CLOCKS,
    *("now", "today", "age", "transaction_timestamp", "txid_current", "get_current_time"),
    *("get_current_timestamp", "current_localtime", "current_localtimestamp"),
)
_idle: dict[int, list[Any]] = {}  # Connections, by process: those from before a fork are not used.


@dataclass(frozen=True)
class Compute(ListStage[Pair]):
    name = "compute"
    flags = (Flag("compute", "NAME=SQL", "set a field by DuckDB's SQL", repeatable=True),)
    sets_fields = True
    idempotent = False

    @classmethod
    def parse(cls, options: Mapping[str, Any]) -> Self:
        found = pairs("compute", options["compute"], distinct=False)
        for name, sql in found:
            field_name("compute", name)
            if not isinstance(sql, str) or not sql.strip():
                raise ArgumentError(
                    f"{option('compute')} needs SQL as text for {name!r}, not {sql!r}."
                )
        return cls(found)

    def apply(self, records: Records, context: Context) -> Records:
        for name, sql in self.items:
            context.set_fields([name], records.schema, f"--compute {quoted(f'{name}={sql}')}")
            records = computed(records, name, sql, option("compute", {name: sql}))
        return records


@dataclass(frozen=True)
class _Expression(SetField):
    """`shown` is the option that gave `sql`, for messages."""

    sql: str
    shown: str

    def values(self, batch: pa.RecordBatch) -> pa.Array:
        duckdb = _duckdb()
        # DuckDB cannot scan a table without columns.
        given = batch.select(self.fields) if self.fields else pa.table({"_": pa.nulls(len(batch))})
        with _connection() as connection:
            try:
                connection.register("records", pa.table(given))
                column = pa.table(connection.sql(_query(self.sql) + " FROM records")).column(0)
            except (duckdb.Error, pa.ArrowException, OSError) as error:
                raise (ManifestError if len(batch) else ArgumentError)(
                    f"In {self.shown}: {_first_lines(error)}"
                ) from None
            finally:
                connection.unregister("records")
        result = pa.record_batch([column.combine_chunks()], ["_"])
        parts = [part.column(0) for part in plain_batches(result)]
        whole = pa.concat_arrays(parts) if parts else pa.nulls(0, plain_type(column.type))
        return whole.cast(_without_decimals(whole.type))


def computed(records: Records, name: str, sql: str, shown: str) -> Records:
    references = _check_expression(sql, shown)
    known = records.fields.names
    exact = [one for one in known if one in references]
    # DuckDB ignores case, so of two fields that differ only in that, it gets the one that is named.
    loose = {one.lower() for one in references} - {one.lower() for one in exact}
    fields = [*exact, *(one for one in known if one.lower() in loose)]
    if len({one.lower() for one in fields}) < len(fields):
        raise ArgumentError(
            f"In {shown}, SQL cannot tell fields apart that differ only in case. "
            f"Use {option('rename')} first."
        )
    step = _Expression(name, tuple(fields), sql, shown)
    try:
        schema = step(empty_batch(records.schema)).schema
    except ArgumentError as error:
        raise ArgumentError(f"{error} The fields are {', '.join(known):.300}.") from None
    return records.mapped(step, schema)


@functools.cache
def _check_expression(sql: str, shown: str) -> frozenset[str]:
    """The names that `sql` mentions, once it is seen to be an expression of one record."""
    where = f"In {shown}"
    statement = _parsed(sql)
    if statement is None:
        raise ArgumentError(f"{where}: {_syntax_error(sql)}")
    if reason := _refusal(statement):
        raise ArgumentError(
            f"{where}, {reason} is not allowed: a value must follow from its own record alone."
        )
    nodes = (node for node in _nodes(statement) if node.get("class") == "COLUMN_REF")
    return frozenset(part for node in nodes for part in node["column_names"])


def _query(sql: str) -> str:
    return f"SELECT ({sql}\n)"  # The line break ends a comment.


def _serialised(query: str) -> Any:
    return json.loads(_rows("SELECT json_serialize_sql(?)", query)[0][0])


def _parsed(sql: str) -> Any:
    """The expression's syntax tree, or None if `sql` is anything but one expression."""

    def parts(query: str) -> tuple[list[Any], Any]:
        statements = _serialised(query).get("statements", [])
        node = statements[0]["node"] if len(statements) == 1 else {}
        return node.pop("select_list", []), node

    expressions, rest = parts(_query(sql))
    return expressions[0] if len(expressions) == 1 and rest == parts("SELECT 1")[1] else None


def _syntax_error(sql: str) -> str:
    message = _serialised(_query(sql)).get("error_message", "it is more than one expression")
    return f"{message}. Text takes single quotes in SQL, and a field's name double ones."


def _refusal(expression: Any) -> str | None:
    """What makes `expression` depend on more than one record, if anything does."""
    for node in _nodes(expression):
        if node.get("class") in _REFUSED:
            return _REFUSED[node["class"]]
        if node.get("class") == "FUNCTION" and _is_refused(name := node["function_name"].lower()):
            return f"{name}()"
        for name in node.get("column_names", ()):
            if name.lower() in _BARE_CLOCKS:
                return str(name)
    return None


@functools.cache
def _is_refused(function: str) -> bool:
    if function in _CLOCKS or function in ("unnest", "unlist"):
        return True
    return any(
        kind == "aggregate"
        or (stability == "VOLATILE" and function != "error")
        or (kind == "macro" and f"{function}(" not in body and _refusal(_parsed(body)) is not None)
        for kind, stability, body in _functions().get(function, ())
    )


@functools.cache
def _functions() -> dict[str, list[tuple[str, str, str]]]:
    query = (
        "SELECT function_name, function_type, stability, macro_definition FROM duckdb_functions()"
    )
    found: dict[str, list[Any]] = {}
    for name, *rest in _rows(query):
        found.setdefault(name, []).append(rest)
    return found


def _nodes(tree: Any) -> Iterator[dict[str, Any]]:
    if isinstance(tree, dict):
        yield tree
    if isinstance(tree, dict | list):
        for child in tree.values() if isinstance(tree, dict) else tree:
            yield from _nodes(child)


def _without_decimals(kind: pa.DataType) -> pa.DataType:
    """SQL reads 0.5 as a decimal, which no training loop wants."""
    if pa.types.is_list(kind) or pa.types.is_fixed_size_list(kind):
        return pa.list_(_without_decimals(kind.value_type), getattr(kind, "list_size", -1))
    if pa.types.is_struct(kind):
        return pa.struct([(field.name, _without_decimals(field.type)) for field in kind])
    return pa.float64() if pa.types.is_decimal(kind) else kind


def _first_lines(error: Exception) -> str:
    """DuckDB's message, without what it says of a query and a table that the user did not write."""
    message = re.split(r"\n\nLINE|Candidate bindings", str(error))[0]
    return " ".join(message.split()).rstrip(".!") + "."


def _duckdb() -> Any:
    try:
        import duckdb
    except ImportError as error:
        raise MissingExtraError.of(option("compute"), "duckdb", "sql") from error
    return duckdb


@contextlib.contextmanager
def _connection() -> Iterator[Any]:
    """A database that holds nothing, for one thread at a time.

    It is kept for the next, not with its thread: closing one while Python exits aborts the process.
    """
    idle = _idle.setdefault(os.getpid(), [])
    try:
        connection = idle.pop()
    except IndexError:
        connection = _duckdb().connect(config=_SETTINGS)
        connection.execute("SET TimeZone = 'UTC'")
    try:
        yield connection
    finally:
        idle.append(connection)


def _rows(query: str, *parameters: str) -> list[Any]:
    with _connection() as connection:
        return list(connection.execute(query, list(parameters)).fetchall())
